"""The decoder's operations, recorded as ONNX nodes.

Floating-point graphs use only standard operators, an explicit mask and a read-only page pool:
the subset that TensorRT also compiles.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from mercury_engines.backends.onnx.attention import PagedAttention
from mercury_engines.backends.onnx.quantise import LEVELS, ZERO_POINT, hadamard, quantise
from mercury_engines.backends.onnx.writer import ELEMENT_TYPES, ORT_DOMAIN, GraphWriter
from mercury_engines.models.model import Model


class OnnxOps:
    def __init__(
        self,
        graph: GraphWriter,
        model: Model,
        dtype: torch.dtype,
        read: Callable[[str], Tensor],
        attention: type[PagedAttention],
    ) -> None:
        self._graph = graph
        self._model = model
        self._config = model.config
        self._dtype = dtype
        self._read = read
        self._attention = attention(graph, model.config, dtype)
        self.kv: list[str] = []
        """Each attention's new keys and values, packed."""

    def embed(self, module: str, ids: str) -> str:
        if module == "head" and self._config.tied_head:
            module = "embed"
        # Tables keep their stored precision: only the rows that are looked up get widened.
        table = self._graph.constant(f"{module}.table", lambda: self._read(f"{module}.weight"))
        return self._graph.node(
            "Cast", self._graph.node("Gather", table, ids), to=ELEMENT_TYPES[self._dtype]
        )

    def linear(self, module: str, x: str) -> str:
        y = self._product(f"{module}.weight", x)
        if f"{module}.bias" in self._model.shapes:
            return self.add(y, self._weight(f"{module}.bias"))
        return y

    def norm(self, module: str, x: str) -> str:
        weight = self._weight(f"{module}.weight")
        per_head = module.endswith((".q_norm", ".k_norm"))
        if per_head:
            x = self._graph.reshape(x, 0, -1, self._config.head_size)
        y = self._graph.node("RMSNormalization", x, weight, epsilon=self._config.norm_eps)
        return self._graph.reshape(y, 0, -1) if per_head else y

    def add(self, a: str, b: str) -> str:
        return self._graph.node("Add", a, b)

    def dot(self, a: str, b: str) -> str:
        return self._graph.node("ReduceSum", self._graph.node("Mul", a, b), self._graph.integers(1))

    def split(self, x: str, widths: Sequence[int]) -> Sequence[str]:
        return self._graph.nodes("Split", [x, self._graph.integers(*widths)], len(widths), axis=1)

    def concat(self, parts: Sequence[str]) -> str:
        return self._graph.node("Concat", *parts, axis=1)

    def swiglu(self, gate: str, up: str) -> str:
        node = self._graph.node
        return node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)

    def attend(self, cache_layer: int, q: str, k: str, v: str) -> str:
        k = self._attention.rotate(k, self._config.num_kv_heads)
        self.kv += [k, v]
        return self._attention.attend(
            cache_layer, self._attention.rotate(q, self._config.num_heads), k, v
        )

    def _product(self, name: str, x: str) -> str:
        weight = self._graph.constant(name, lambda: self._read(name).to(self._dtype).T)
        return self._graph.node("MatMul", x, weight)

    def _weight(self, name: str) -> str:
        return self._graph.constant(name, lambda: self._read(name).to(self._dtype))


class Int8Ops(OnnxOps):
    """Integer products with a scale per row, so that no row depends on the rest of its batch."""

    def _product(self, name: str, x: str) -> str:
        graph, features = self._graph, self._model.shapes[name][1]
        mix = hadamard(features)
        blocks = self._graph.reshape(x, -1, len(mix))
        mixed = graph.node("MatMul", blocks, graph.constant(f"hadamard{len(mix)}", lambda: mix))
        x = self._graph.reshape(mixed, -1, features)

        # A row of zeros divides to NaN, which quantises to some integer and is scaled back by zero.
        peak = graph.node("ReduceMax", graph.node("Abs", x), graph.integers(1))
        step = graph.constant("int8_step", lambda: torch.tensor(1 / LEVELS))
        zero = graph.constant("int8_zero", lambda: torch.tensor(ZERO_POINT, dtype=torch.uint8))
        integers = graph.node("QuantizeLinear", graph.node("Div", x, peak), step, zero)

        quantised = cache(lambda: quantise(self._read(name)))
        weight = graph.constant(name, lambda: quantised()[0])
        scale = graph.constant(f"{name}_scale", lambda: quantised()[1] / LEVELS)
        return graph.node(
            "MatMulIntegerToFloat", integers, weight, peak, scale, zero, zero, domain=ORT_DOMAIN
        )
