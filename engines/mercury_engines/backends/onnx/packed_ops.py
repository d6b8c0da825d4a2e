"""Records matmuls with quantised weights, as Q/DQ nodes for TensorRT or as ONNX Runtime's own kernels."""

from collections.abc import Callable

import torch
from onnx import TensorProto
from torch import Tensor

from mercury_engines.backends.onnx.ops import OnnxOps
from mercury_engines.backends.onnx.writer import ORT_DOMAIN
from mercury_engines.models.weights.packed import (
    GROUP,
    MAX_LEVEL,
    Packed,
    hadamard,
    pack_nibbles,
    round_to_nearest,
)

_ZERO_POINT = 128  # Both operands are unsigned: on AVX2, the signed kernel's 16-bit sums saturate.
_INT8_ACTIVATIONS = 4  # The MatMulNBits accuracy level that gives each group of each row a scale.


class QdqOps(OnnxOps):
    """Expresses quantised weights with standard Q/DQ nodes, for TensorRT."""

    def embed(self, module: str, ids: str) -> str:
        module = "embed" if module == "head" and self._config.tied_head else module
        packed = self._table(f"{module}.weight")
        if packed is None:
            return super().embed(module, ids)
        values = self._graph.constant(f"{module}.table", lambda: packed.values)
        scales = self._graph.constant(
            f"{module}.steps", lambda: packed.scales[:, 0].to(self._dtype)
        )
        return self._rotated(self._look_up(values, scales, ids), self._config.hidden_size)

    def _look_up(self, values: str, scales: str, ids: str) -> str:
        """Dequantises before the lookup, because TensorRT lets only DequantizeLinear read an int8 constant."""
        table = self._graph.node("DequantizeLinear", values, scales, axis=0)
        return self._graph.node("Gather", table, ids)

    def _table(self, name: str) -> Packed | None:
        return self._packed(name)

    def _matmul(self, name: str, read: Callable[[], Tensor], features: int, x: str) -> str:
        packed = self._packed(name) if name in self._shapes else round_to_nearest(read(), "int8")
        if packed is None:
            return super()._matmul(name, read, features, x)
        x = self._rotated(x, features)
        y = self._packed_matmul(name, packed, x)
        if packed.down is None or packed.up is None:
            return y
        for side, factor in (("down", packed.down), ("up", packed.up)):
            x = super()._matmul(f"{name}_{side}", factor.clone, features, x)
        return self.add(y, x)

    def _packed_matmul(self, name: str, packed: Packed, x: str) -> str:
        """Records standard nodes, which a compiler fuses into one kernel that reads the quantised weight."""
        graph = self._graph
        # A stack of experts is stored as one matrix, with their outputs side by side.
        levels, steps = packed.levels().flatten(0, -2).T, packed.scales.flatten(0, -2)
        if packed.precision == "int4":
            values = graph.constant(
                name,
                lambda: pack_nibbles(levels.contiguous().view(torch.uint8) & 15),
                TensorProto.INT4,
            )
            size = packed.group_size
            by_group = steps[:, :: size // GROUP].T
            scales = graph.constant(f"{name}_scale", lambda: by_group.to(self._dtype))
            weight = graph.node("DequantizeLinear", values, scales, axis=0, block_size=size)
        else:
            values = graph.constant(name, lambda: levels)
            scales = graph.constant(f"{name}_scale", lambda: steps[:, 0].to(self._dtype))
            weight = graph.node("DequantizeLinear", values, scales, axis=1)
        if self._expert:
            by_expert = graph.reshape(weight, 0, len(packed.values), -1)
            weight = graph.node("Gather", by_expert, self._expert, axis=1)
        if packed.input_scale is not None:
            step = graph.scalar(float(packed.input_scale), self._dtype)
            zero = graph.scalar(0.0, torch.float8_e4m3fn)
            quantised = graph.node("QuantizeLinear", x, step, zero)
            x = graph.node("DequantizeLinear", quantised, step, zero)
        return graph.node("MatMul", x, weight)

    def _rotated(self, x: str, features: int) -> str:
        graph, matrix = self._graph, hadamard(features)
        constant = graph.constant(f"hadamard{len(matrix)}", lambda: matrix.to(self._dtype))
        blocks = graph.node("MatMul", graph.reshape(x, -1, len(matrix)), constant)
        return graph.reshape(blocks, -1, features)


class IntegerOps(QdqOps):
    """Uses ONNX Runtime's integer kernels. Activations are scaled per row, so no row depends on its batch."""

    def _table(self, name: str) -> Packed | None:
        """A table is not quantised on loading: being memory-mapped, only its used rows cost memory."""
        return self._packed(name) if self._model.source.quantised else None

    def _look_up(self, values: str, scales: str, ids: str) -> str:
        rows, steps = (self._graph.node("Gather", table, ids) for table in (values, scales))
        return self._graph.node("DequantizeLinear", rows, steps, axis=0)

    def _packed_matmul(self, name: str, packed: Packed, x: str) -> str:
        return (self._int4 if packed.precision == "int4" else self._int8)(name, packed, x)

    def _int8(self, name: str, packed: Packed, x: str) -> str:
        graph, limit = self._graph, MAX_LEVEL["int8"]
        # A row of zeros divides to NaN, which quantises to some integer and is scaled back by zero.
        peak = graph.node("ReduceMax", graph.node("Abs", x), graph.integers(1))
        zero = graph.scalar(_ZERO_POINT, torch.uint8)
        normalised = graph.node("Div", x, peak)
        integers = graph.node("QuantizeLinear", normalised, graph.scalar(1 / limit), zero)
        weight = self._matrix(name, lambda: (packed.values.view(torch.uint8) ^ _ZERO_POINT).mT)
        scale = self._matrix(f"{name}_scale", lambda: packed.scales[..., 0] / limit)
        return graph.node(
            "MatMulIntegerToFloat", integers, weight, peak, scale, zero, zero, domain=ORT_DOMAIN
        )

    def _int4(self, name: str, packed: Packed, x: str) -> str:
        outputs, groups = packed.scales.shape[-2:]
        return self._graph.node(
            "MatMulNBits",
            x,
            self._matrix(name, lambda: packed.values.unflatten(-1, (groups, -1))),
            self._matrix(f"{name}_scale", packed.scales.float),
            domain=ORT_DOMAIN,
            K=groups * GROUP,
            N=outputs,
            bits=4,
            block_size=GROUP,
            accuracy_level=_INT8_ACTIVATIONS,
        )
