"""One rank's side of each `Backend` call: the work on its shard, and the all-reduces that complete it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.backends.memory import affordable_pages
from mercury_engines.backends.parallel.group import Group
from mercury_engines.backends.parallel.shard import Shard
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions


class Rank(ABC):
    """Starts in three stages (construction, `load`, `join`), between which the leader waits for every rank."""

    backend: Backend

    def __init__(
        self, model: Model, choice: BackendChoice, options: EngineOptions, index: int
    ) -> None:
        self._choice, self._index, self._size = choice, index, options.tensor_parallel_size
        self._options = options
        self._shard = Shard(model, index, self._size)
        self._gpu = choice.gpus[index] if choice.gpus else None
        resident = self._shard if self._gpu else model  # On a CPU, all ranks share one memory.
        self.affordable_pages = affordable_pages(resident, choice, options, self._gpu)

    @abstractmethod
    def load(self, num_pages: int) -> None:
        """Opens `backend` on the shard, whose layers do their all-reduces over `group` once it exists."""

    def join(self, rendezvous: str) -> None:
        device = self._gpu.device if self._gpu else CPU
        self.group = Group(rendezvous, self._index, self._size, device)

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
