"""The decoder's operations with Triton kernels where eager torch would launch many or wait."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from mercury_engines.backends.torch_ops import TorchOps
from mercury_engines.kernels.experts import Tiles, grouped_linear, tile_by_expert
from mercury_engines.kernels.rows import rms_norm
from mercury_engines.models.config import MoeConfig
from mercury_engines.models.ops import Ops
from mercury_engines.models.packed import Packed


class FusedOps(TorchOps):
    _tiles: Tiles | None = None
    _num_experts = 0

    def _product(self, module: str, x: Tensor) -> Tensor:
        if self._tiles is None:
            return super()._product(module, x)
        weight = self._weights[f"{module}.weight"]
        if isinstance(weight, Packed):
            x, weight = weight.operand(x), weight.widened(x.dtype)
        return grouped_linear(x, weight, self._tiles)

    def norm(self, module: str, x: Tensor) -> Tensor:
        weight = self._dense(f"{module}.weight")
        return rms_norm(x, len(weight), weight, self._norm_eps)

    def unit_norm(self, x: Tensor, size: int) -> Tensor:
        return rms_norm(x, size, None, self._norm_eps)

    def route(self, module: str, x: Tensor, moe: MoeConfig) -> tuple[Tensor, Tensor]:
        self._num_experts = moe.num_experts
        return super().route(module, x, moe)

    def mix(
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        run: Callable[[Ops[Tensor], Tensor], Tensor],
    ) -> Tensor:
        grouped = copy.copy(self)
        grouped._tiles = tiles = tile_by_expert(experts, self._num_experts)
        made = run(grouped, x[tiles.order // experts.shape[1]])
        # Put back in order and summed, since atomic adds would round differently on each run.
        by_choice = torch.empty_like(made).index_copy_(0, tiles.order, made)
        return (by_choice.view(*experts.shape, -1) * weights[..., None]).sum(dim=1).to(x.dtype)
