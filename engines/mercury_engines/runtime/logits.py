"""Turns a pass into each sequence's picks, a chunk of logits at a time so that memory stays bounded."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS, LOGIT_ROWS
from mercury_engines.denoise.method import Work
from mercury_engines.denoise.sampler_output import SamplerInput, SamplerOutput, reduce
from mercury_engines.tensors import beside

Head = Callable[[Tensor], Tensor]


class LogitReader:
    """Chunks ignore where one sequence's rows end, so small sequences share a read of the head."""

    def __init__(self, head: Head, hidden: Tensor, cpu_rows: int = LOGIT_ROWS) -> None:
        self._head = head
        self._hidden = hidden
        self._size = cpu_rows if hidden.is_cpu else DEVICE_LOGIT_ROWS
        self._first = 0
        self._chunk = hidden[:0]

    def rows(self, offset: int, start: int, end: int) -> Iterator[Tensor]:
        """The logits of `hidden[offset:][start:end]`, in pieces. Calls must go through the rows in order."""
        start, end = offset + start, offset + end
        while start < end:
            if start >= self._first + len(self._chunk):
                self._first = start
                self._chunk = self._head(self._hidden[start : start + self._size])
            piece = self._chunk[start - self._first : end - self._first]
            start += len(piece)
            yield piece


def first_rows(batch: Sequence[Work]) -> list[int]:
    return list(accumulate((len(work.span.tokens) for work in batch[:-1]), initial=0))


def read_pass(
    head: Head, batch: Sequence[Work], activations: Activations, cpu_rows: int
) -> Iterator[tuple[Tensor, SamplerOutput] | None]:
    """For each work, the hidden states that it reads and its picks; None if its pass was not finite.

    A CPU draws a row only when it is taken. A GPU draws them all, and is waited for once.
    """
    firsts = first_rows(batch)
    read = [first + row for work, first in zip(batch, firsts, strict=True) for row in work.read]
    hidden = activations.hidden[beside(activations.hidden, read)]
    asks = [work.ask for work in batch if work.ask]
    tables = (
        _reduce_all(head, hidden, SamplerInput.joined(asks)) if asks and not hidden.is_cpu else []
    )
    # A sum is finite only if its terms are. One NaN in the pool would spread to other requests.
    finite = (activations.hidden.sum(dim=1) + activations.kv.sum(dim=1)).isfinite()
    copied = torch.cat([finite.float(), *(table.flatten() for table in tables)]).tolist()
    width = tables[0].shape[1] if tables else 1
    ready = [copied[at : at + width] for at in range(len(finite), len(copied), width)]

    reader, end = LogitReader(head, hidden, cpu_rows), 0
    for work, first in zip(batch, firsts, strict=True):
        start, end = end, end + len(work.read)
        picks = SamplerOutput(
            work.ask, partial(reader.rows, start), ready[start:end] if tables else None
        )
        is_finite = all(copied[first : first + len(work.span.tokens)])
        yield (hidden[start:end], picks) if is_finite else None


def _reduce_all(head: Head, hidden: Tensor, ask: SamplerInput) -> list[Tensor]:
    return [
        reduce(head(hidden[at : at + DEVICE_LOGIT_ROWS]), ask.rows(at, at + DEVICE_LOGIT_ROWS))
        for at in range(0, len(hidden), DEVICE_LOGIT_ROWS)
    ]
