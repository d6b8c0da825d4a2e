"""Runs a batch through a back end, and commits the rows that are kept."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.memory import CPU_LOGIT_ROWS
from mercury_engines.runner.logits import SampledPass
from mercury_engines.runner.out_of_memory import retry_in_halves
from mercury_engines.runner.work import StepWork


class ModelRunner:
    """Its logits span `vocab_size`, since a draft model's vocabulary may be padded unlike its target's."""

    def __init__(self, backend: Backend, vocab_size: int, cpu_rows: int = CPU_LOGIT_ROWS) -> None:
        self._backend, self._vocab_size, self._cpu_rows = backend, vocab_size, cpu_rows

    def forward(self, batch: Sequence[StepWork]) -> SampledPass:
        """Queues the pass and its sampling on the device, and waits for neither."""
        return SampledPass(self._backend, self._head, batch, self._cpu_rows)

    def commit(self, spans: Iterable[Span], kv: Tensor, kept: Iterable[Sequence[int]]) -> None:
        """Copies each span's `kept` rows of `kv`, `[tokens, kv_width]`, to the end of its KV cache."""
        cache, first = self._backend.kv_cache, 0
        size, rows, slots = cache.page_size, list[int](), list[int]()
        for span, own in zip(spans, kept, strict=True):
            keys = range(span.num_cached, span.num_cached + len(own))
            slots += (span.pages[key // size] * size + key % size for key in keys)
            rows += (first + row for row in own)
            first += len(span.tokens)
        if rows:
            cache.commit(kv, slots, rows)

    def _head(self, hidden: Tensor) -> Tensor:
        logits = retry_in_halves(self._backend.head, hidden)
        padding = self._vocab_size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, padding), value=-math.inf) if padding else logits
