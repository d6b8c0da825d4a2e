"""The decoder's operations as Triton kernels."""

import copy

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.lora import LoraBatch
from mercury_engines.backends.torch.attention import PassAttention
from mercury_engines.backends.torch.ops import Attend, TorchOps, Weights, beyond_capacity
from mercury_engines.kernels import experts as routing
from mercury_engines.kernels import matmul, rows
from mercury_engines.kernels.hadamard import NO_OPERAND, Operand
from mercury_engines.kernels.launch import Target
from mercury_engines.models.config import MoeConfig
from mercury_engines.models.ops import RunExpert
from mercury_engines.models.weights.packed import Packed

_CUBLAS_ROWS = 17  # From this many rows, cuBLAS is faster than our kernel on unquantised weights.


class FusedOps(TorchOps):
    """Replaces the operations for which eager torch would launch many kernels or wait for the GPU."""

    _tiles: routing.Tiles | None = None
    _num_experts = 0

    def __init__(
        self,
        target: Target,
        weights: Weights,
        norm_eps: float,
        attend: Attend,
        lora: LoraBatch | None,
    ) -> None:
        super().__init__(weights, norm_eps, attend, lora)
        self._target = target
        self._operands: dict[str, Tensor | None] = {}
        """The transformed input of a quantised module, which the kernel before its matmul has stored."""

    def norm(self, module: str, x: Tensor) -> Tensor:
        return self.add_norm(module, x, None)[1]

    def add_norm(
        self, module: str, x: Tensor, update: Tensor | None, into: str = ""
    ) -> tuple[Tensor, Tensor]:
        weight, operand = self._dense(f"{module}.weight"), self._operand_for(into, x)
        return rows.rms_norm(x, len(weight), weight, self._norm_eps, self._target, update, operand)

    def unit_norm(self, x: Tensor, size: int) -> Tensor:
        return rows.rms_norm(x, size, None, self._norm_eps, self._target)[1]

    def gate(self, gate_up: Tensor, size: int, gelu: bool, into: str = "") -> Tensor:
        return rows.gate(gate_up, size, gelu, self._target, self._operand_for(into, gate_up))

    def attend_layer(
        self, layer: str, cache_layer: int, q: Tensor, k: Tensor, v: Tensor, is_normed: bool
    ) -> Tensor:
        assert isinstance(self._attend, PassAttention)
        norms = None
        if is_normed:
            query, key = (self._dense(f"{layer}.{name}_norm.weight") for name in "qk")
            norms = rows.HeadNorms(query, key, self._norm_eps)
        into = f"{layer}.out" if self._attend.stores_operand(cache_layer) else ""
        return self._attend(cache_layer, q, k, v, norms, self._operand_for(into, q))

    def route(self, module: str, x: Tensor, moe: MoeConfig) -> tuple[Tensor, Tensor]:
        self._num_experts = moe.num_experts
        logits = functional.linear(x.float(), self._dense(f"{module}.weight"))
        bias, gains = (
            self._dense(name) if name in self._weights else None
            for name in (f"{module}.bias", f"{module}.scale")
        )
        if moe.capacity:
            scores = logits.sigmoid() if moe.sigmoid else logits.softmax(dim=-1)
            bias = scores.new_zeros(1) if bias is None else bias
            bias = bias + beyond_capacity(scores + bias, moe)
        return routing.route(logits, bias, gains, moe, self._target)

    def mix(self, x: Tensor, experts: Tensor, weights: Tensor, run: RunExpert[Tensor]) -> Tensor:
        grouped = copy.copy(self)
        grouped._tiles = tiles = routing.tile_by_expert(experts, self._num_experts, self._target)
        expert_outputs = run(grouped, x.index_select(0, tiles.sources))
        return routing.combine(expert_outputs, tiles, weights, self._target)

    def _operand_for(self, module: str, x: Tensor) -> Operand:
        weight = self._weights.get(f"{module}.weight")
        if not isinstance(weight, Packed) or not matmul.supports(weight, self._target):
            return NO_OPERAND
        operand = Operand.of(weight, len(x), x)
        self._operands[module] = operand.out
        return operand

    def _matmul(self, module: str, x: Tensor) -> Tensor:
        weight, target, tiles = self._weights[f"{module}.weight"], self._target, self._tiles
        # In bf16 the best logits would tie.
        dtype = torch.float32 if module in ("head", "drafter.head") else x.dtype
        if not isinstance(weight, Packed):
            prefers_triton = target.is_compiled and (len(x) < _CUBLAS_ROWS or dtype != x.dtype)
            if tiles or prefers_triton:
                return matmul.matmul(x, weight, target, tiles, dtype)
            return functional.linear(x, weight)
        if not matmul.supports(weight, target):
            if tiles:
                return matmul.matmul(weight.operand(x), weight.dequantised(x.dtype), target, tiles)
            return super()._matmul(module, x)
        y = matmul.matmul(x, weight, target, tiles, dtype, operand=self._operands.pop(module, None))
        if weight.up is not None and weight.down is not None:
            low_rank = functional.linear(weight.operand(x), weight.down.to(x.dtype))
            if tiles:
                return y + matmul.matmul(low_rank, weight.up.to(x.dtype), target, tiles)
            y.addmm_(low_rank.to(dtype), weight.up.to(dtype).T)
        return y
