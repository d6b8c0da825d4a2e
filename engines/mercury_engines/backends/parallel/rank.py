"""One rank's side of each `Backend` call: the work on its shard, and the all-reduces that complete it."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.backends.memory import affordable_pages
from mercury_engines.backends.parallel.group import Group
from mercury_engines.backends.parallel.shard import ROW_PARALLEL, VOCAB_PARALLEL, Shard
from mercury_engines.backends.tensorrt.backend import TensorRtBackend, open_plans
from mercury_engines.backends.tensorrt.specs import plan_spec_for
from mercury_engines.backends.torch.placement import open_torch
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops
from mercury_engines.options import EngineOptions


class Rank:
    """Starts in three stages (construction, `load`, `join`), between which the leader waits for every rank."""

    def __init__(
        self, model: Model, choice: BackendChoice, options: EngineOptions, index: int
    ) -> None:
        self._choice, self._index, self._size = choice, index, options.tensor_parallel_size
        self._options = options
        self._shard = Shard(model, index, self._size)
        self._gpu = choice.gpus[index] if choice.gpus else None
        resident = self._shard if self._gpu else model  # On a CPU, all ranks share one memory.
        self.affordable_pages = affordable_pages(resident, choice, options, self._gpu)

    def load(self, num_pages: int) -> None:
        if self._choice.backend == "tensorrt":
            assert self._gpu is not None
            spec = plan_spec_for(
                self._options, self._shard, self._gpu, kernels=self._choice.kernels
            )
            folder = spec.cache_folder(
                self._options.cache_dir
            )  # The leader has built every rank's.
            self.backend: Backend = open_plans(
                spec, folder, self._gpu, lambda: num_pages, self._options.cuda_graphs
            )
            return
        self.backend = open_torch(
            self._shard, self._choice, self._options, num_pages, self._gpu, self._wrap
        )

    def join(self, rendezvous: str) -> None:
        device = self._gpu.device if self._gpu else CPU
        self.group = Group(rendezvous, self._index, self._size, device)
        if isinstance(self.backend, TensorRtBackend):
            self.backend.runner.communicator = self.group.communicator()

    def close(self) -> None:
        """NCCL's teardown waits for every CUDA graph that captured a collective, so those go first."""
        if hasattr(self, "group"):
            self.backend.close()
            self.group.abort()

    def forward(self, spans: Sequence[Span]) -> Activations:
        activations = self.backend.forward(spans)
        self._kv = activations.kv
        return activations

    def commit(self, slots: Sequence[int], rows: Sequence[int] | None) -> None:
        self.backend.kv_cache.commit(self._kv, slots, rows)

    def clear(self, pages: Sequence[int]) -> None:
        self.backend.kv_cache.clear(pages)

    def head(self, hidden: Tensor) -> Tensor:
        own = self._shard.vocabulary
        margins = (own.start, self._shard.config.vocab_size - own.stop)
        return self.group.all_reduce(torch.nn.functional.pad(self.backend.head(hidden), margins))

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        own = self._shard.vocabulary
        part = self.backend.expected_embedding(probabilities[:, own.start : own.stop])
        return self.group.all_reduce(part)

    def denoise(self, *arguments: Any) -> Tensor:
        return self.backend.denoise(*arguments)

    def read_out(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self.backend.read_out(*arguments)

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

    def mix(
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        run: Callable[[Ops[Tensor], Tensor], Tensor],
    ) -> Tensor:
        """`run` gets the unwrapped operations, so that all the experts share one all-reduce."""
        return self._group.all_reduce(self._ops.mix(x, experts, weights, run))
