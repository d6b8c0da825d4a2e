"""Turns a forward pass into each sequence's sampler output, computing logits in chunks to bound memory."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, compress, islice

import numpy as np
import torch
from torch import Tensor

from mercury_engines.backends.base import Backend
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS
from mercury_engines.runner.work import StepWork
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sample.table import Head, sample_states
from mercury_engines.tensors import start_copy, to_device_of


class LogitReader:
    """Computes logits of `[rows, hidden]` on demand. Chunks span sequences, so short ones share a head call."""

    def __init__(self, head: Head, hidden: Tensor, cpu_rows: int) -> None:
        self._head = head
        self._hidden = hidden
        self._size = cpu_rows if hidden.is_cpu else DEVICE_LOGIT_ROWS
        self._first = 0
        self._chunk = hidden[:0]

    def rows(self, offset: int, start: int, end: int) -> Iterator[Tensor]:
        """Yields the logits of `hidden[offset:][start:end]` in `[rows, vocab]` pieces, fastest in order."""
        start, end = offset + start, offset + end
        while start < end:
            if not self._first <= start < self._first + len(self._chunk):
                self._first = start
                self._chunk = self._head(self._hidden[start : start + self._size])
            piece = self._chunk[start - self._first : end - self._first]
            start += len(piece)
            yield piece


class SampledPass:
    """A CPU samples a row only when it is taken. A GPU samples all rows ahead, and is waited for only once."""

    def __init__(
        self, backend: Backend, head: Head, batch: Sequence[StepWork], cpu_rows: int
    ) -> None:
        activations = backend.forward([work.span for work in batch])
        self.batch, self.kv = batch, activations.kv
        self._head, self._cpu_rows = head, cpu_rows
        self._firsts = list(accumulate((len(work.span.tokens) for work in batch[:-1]), initial=0))
        pairs = zip(batch, self._firsts, strict=True)
        rows = [first + i for work, first in pairs for i in work.logit_rows]
        self._hidden = hidden = activations.hidden[to_device_of(activations.hidden, rows)]
        inputs = [work.sampler_input for work in batch if work.sampler_input]
        table = None
        if inputs and not hidden.is_cpu:
            is_sampled = [bool(work.sampler_input) for work in batch for _ in work.logit_rows]
            if not all(is_sampled):
                hidden = activations.hidden[to_device_of(hidden, list(compress(rows, is_sampled)))]
            table = sample_states(backend, head, hidden, SamplerInput.joined(inputs))
        # A sum is finite only if its terms are. One NaN in the KV cache would spread to other requests.
        finite = (activations.hidden.sum(dim=1) + activations.kv.sum(dim=1)).isfinite()
        self._num_tokens, self._width = len(finite), 0 if table is None else table.shape[1]
        flags = finite.float()
        self._copy = start_copy(flags if table is None else torch.cat([flags, table.flatten()]))

    def results(self) -> Iterator[tuple[Tensor, SamplerOutput] | None]:
        """Yields each work's `[logit_rows, hidden]` states and sampler output, or None after a NaN."""
        copied = self._copy()
        finite, table = copied[: self._num_tokens], copied[self._num_tokens :]
        ready = iter(table.reshape(-1, self._width).tolist()) if self._width else None
        reader, end = LogitReader(self._head, self._hidden, self._cpu_rows), 0
        states = self._hidden.split([len(work.logit_rows) for work in self.batch])
        are_finite = np.minimum.reduceat(finite, self._firsts).tolist()
        for work, hidden, is_finite in zip(self.batch, states, are_finite, strict=True):
            start, end = end, end + len(work.logit_rows)
            own = list(islice(ready, end - start)) if ready and work.sampler_input else None
            sampled = SamplerOutput(work.sampler_input, partial(reader.rows, start), own)
            yield (hidden, sampled) if is_finite else None
