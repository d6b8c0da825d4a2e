"""Records the decoder's operations as ONNX nodes.

Floating-point graphs use only standard operators, an explicit mask and a read-only KV cache, because that is
the subset that TensorRT also compiles.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mercury_engines.backends.onnx import experts as moe_nodes
from mercury_engines.backends.onnx.attention import PagedAttention
from mercury_engines.backends.onnx.writer import GraphWriter
from mercury_engines.models.config import MoeConfig
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops, RunExpert
from mercury_engines.models.weights.adapters import adaptable
from mercury_engines.models.weights.packed import Packed
from mercury_engines.options import Variant

MakeAttention = Callable[..., PagedAttention]


class OnnxOps(Ops[str]):
    """`Ops` on the names of graph values, with floating-point weights. `on_read` reports progress."""

    def __init__(
        self,
        graph: GraphWriter,
        model: Model,
        precision: str,
        dtype: torch.dtype,
        on_read: Callable[[str], None],
        attention: MakeAttention,
        variant: Variant,
    ) -> None:
        self._graph = graph
        self._model, self._precision, self._on_read = model, precision, on_read
        self._shapes = model.shapes
        self._config = model.config
        self._dtype = dtype
        self._int8_cache = variant.int8_cache
        self._adaptable = adaptable(model.config) if variant.adapters else {}
        self._attention = attention
        self._expert: str | None = None
        self.kv: list[str] = []
        """The new keys and values of each attention layer in turn, each `[tokens, kv_heads * head_size]`."""

    def embed(self, module: str, ids: str) -> str:
        if module == "head" and self._config.tied_head:
            module = "embed"
        # Tables keep their stored precision: only the rows that are looked up are cast.
        table = self._graph.constant(f"{module}.table", lambda: self._read(f"{module}.weight"))
        return self._graph.cast(self._graph.node("Gather", table, ids), self._dtype)

    def linear(self, module: str, x: str) -> str:
        name = f"{module}.weight"
        y = self._matmul(name, lambda: self._read(name), self._shapes[name][-1], x)
        if module in self._adaptable:
            y = self.add(y, self._lora_update(module, x))
        if f"{module}.bias" in self._shapes:
            return self.add(y, self._weight(f"{module}.bias", self._dtype))
        return y

    def expected_embedding(self, probabilities: str) -> str:
        """Multiplies `[tokens, vocab]` by the embedding table, giving `[tokens, hidden]`."""
        name, vocab_size = "embed.transposed", self._config.vocab_size
        return self._matmul(name, lambda: self._read("embed.weight").T, vocab_size, probabilities)

    def norm(self, module: str, x: str) -> str:
        name = f"{module}.weight"
        head_size = self._shapes[name][0] if module.endswith((".q_norm", ".k_norm")) else None
        return self._norm(x, self._weight(name, self._dtype), head_size)

    def unit_norm(self, x: str, size: int) -> str:
        ones = self._graph.constant(f"ones{size}", lambda: torch.ones(size, dtype=self._dtype))
        return self._norm(x, ones, size)

    def add(self, a: str, b: str) -> str:
        return self._graph.node("Add", a, b)

    def multiply(self, a: str, b: str) -> str:
        return self._graph.node("Mul", a, b)

    def scale(self, x: str, factor: float) -> str:
        return self.multiply(x, self._graph.scalar(factor, self._dtype))

    def select(self, flags: str, where_set: str, otherwise: str) -> str:
        column = self._graph.cast(self._graph.reshape(flags, -1, 1), torch.bool)
        return self._graph.node("Where", column, where_set, otherwise)

    def dot(self, a: str, b: str) -> str:
        return self._graph.node("ReduceSum", self.multiply(a, b), self._graph.integers(1))

    def split(self, x: str, widths: Sequence[int]) -> Sequence[str]:
        return self._graph.nodes("Split", [x, self._graph.integers(*widths)], len(widths), axis=1)

    def concat(self, parts: Sequence[str]) -> str:
        return self._graph.node("Concat", *parts, axis=1)

    def silu(self, x: str) -> str:
        return self.multiply(x, self._graph.node("Sigmoid", x))

    def gelu(self, x: str) -> str:
        return self._graph.node("Gelu", x, approximate="tanh")

    def tanh(self, x: str) -> str:
        return self._graph.node("Tanh", x)

    def attend(self, cache_layer: int, q: str, k: str, v: str) -> str:
        shape = self._config.attention[cache_layer]
        kind = self._config.attention_kinds.index(shape)
        attention = self._attention(self._graph, shape, kind, self._dtype, self._int8_cache)
        k = attention.rotate(k, shape.num_kv_heads)
        self.kv += [k, v]
        return attention.attend(cache_layer, attention.rotate(q, shape.num_heads), k, v)

    def store(self, cache_layer: int, k: str, v: str) -> None:
        raise NotImplementedError  # Only a DFlash drafter needs this, and the loaders refuse one.

    def route(self, module: str, x: str, moe: MoeConfig) -> tuple[str, str]:
        weight, bias, scales = (
            self._weight(name, torch.float32) if name in self._shapes else None
            for name in (f"{module}.weight", f"{module}.bias", f"{module}.scale")
        )
        assert weight is not None
        logits = self._graph.node("Gemm", self._graph.cast(x, torch.float32), weight, transB=1)
        return moe_nodes.route(self._graph, logits, moe, bias, scales)

    def mix(self, x: str, experts: str, weights: str, run: RunExpert[str]) -> str:
        def in_body(body: GraphWriter, expert: str, rows: str) -> str:
            expert_ops = copy.copy(self)
            expert_ops._graph, expert_ops._expert = body, expert
            return run(expert_ops, rows)

        return moe_nodes.mix(self._graph, x, experts, weights, self._dtype, in_body)

    def _read(self, name: str) -> Tensor:
        self._on_read(name)
        return self._model.read(name)

    def _packed(self, name: str) -> Packed | None:
        self._on_read(name)
        return self._model.packed(name, self._precision)

    def _lora_update(self, module: str, x: str) -> str:
        """Returns the LoRA update. All adapters are concatenated by rank, and each row keeps only its own."""
        graph, (outputs, inputs), ranks = self._graph, self._adaptable[module], f"{module}.ranks"
        down = graph.input(f"{module}.adapter_down", self._dtype, (inputs, ranks))
        up = graph.input(f"{module}.adapter_up", self._dtype, (ranks, outputs))
        is_own = graph.node(
            "Equal",
            graph.reshape(graph.input("owners", torch.int64, ("tokens",)), -1, 1),
            graph.input(f"{module}.adapter_owners", torch.int64, (ranks,)),
        )
        own = graph.node("Where", is_own, graph.node("MatMul", x, down), graph.scalar(0.0))
        return graph.node("MatMul", own, up)

    def _matmul(self, name: str, read: Callable[[], Tensor], features: int, x: str) -> str:
        return self._graph.node("MatMul", x, self._matrix(name, lambda: read().to(self._dtype).mT))

    def _matrix(self, name: str, make: Callable[[], Tensor]) -> str:
        """Returns a stored tensor, or within `mix` the current expert's slice of it."""
        stored = self._graph.constant(name, make)
        return self._graph.node("Gather", stored, self._expert) if self._expert else stored

    def _weight(self, name: str, dtype: torch.dtype) -> str:
        return self._graph.constant(name, lambda: self._read(name).to(dtype))

    def _norm(self, x: str, weight: str, group_size: int | None) -> str:
        groups = self._graph.reshape(x, 0, -1, group_size) if group_size else x
        y = self._graph.node("RMSNormalization", groups, weight, epsilon=self._config.norm_eps)
        return self._graph.reshape(y, 0, -1) if group_size else y
