"""A tensor-parallel rank on torch, which adds the all-reduces around its operations."""

from typing import Any, cast

from torch import Tensor

from mercury_engines.backends.parallel.group import Group
from mercury_engines.backends.parallel.rank import Rank
from mercury_engines.backends.parallel.shard import ROW_PARALLEL, VOCAB_PARALLEL
from mercury_engines.backends.torch.placement import open_torch
from mercury_engines.models.ops import Ops, RunExpert


class TorchRank(Rank):
    def load(self, num_pages: int) -> None:
        self.backend = open_torch(
            self._shard, self._choice, self._options, num_pages, self._gpu, self._wrap
        )

    def _wrap(self, ops: Ops[Tensor]) -> Ops[Tensor]:
        return cast("Ops[Tensor]", _AllReduceOps(ops, self.group, self._shard.vocabulary))


class _AllReduceOps:
    def __init__(self, ops: Ops[Tensor], group: Group, vocabulary: range) -> None:
        self._ops = ops
        self._group = group
        self._vocabulary = vocabulary

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, module: str, ids: Tensor) -> Tensor:
        if module not in VOCAB_PARALLEL:
            return self._ops.embed(module, ids)
        ids = ids.to(self._group.device) - self._vocabulary.start
        own = ids.clamp(0, len(self._vocabulary) - 1)
        return self._group.all_reduce(self._ops.embed(module, own).where((own == ids)[:, None], 0))

    def linear(self, module: str, x: Tensor) -> Tensor:
        y = self._ops.linear(module, x)
        return self._group.all_reduce(y) if module.rsplit(".", 1)[-1] in ROW_PARALLEL else y

    def mix(self, x: Tensor, experts: Tensor, weights: Tensor, run: RunExpert[Tensor]) -> Tensor:
        """`run` gets the unwrapped operations, so that all the experts share one all-reduce."""
        return self._group.all_reduce(self._ops.mix(x, experts, weights, run))
