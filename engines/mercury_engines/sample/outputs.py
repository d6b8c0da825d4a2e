"""The sampler's output, from which a method takes one sequence's rows."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.sample.draw import masked
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.logprobs import RowLogprobs
from mercury_engines.sample.table import NUM_CANDIDATES, SampledRow, reduce

NOT_FINITE = "the model produced values that are not finite"
_WIDTH = len(SampledRow._fields)


def _reduce_to_host(
    logits: Tensor, inputs: SamplerInput, allowed: Tensor | None
) -> list[list[float]]:
    """Does `reduce` and copies the table to the host. Greedy rows on a CPU need only numpy's argmax."""
    wants_more = inputs.measures or inputs.drafts or inputs.processors
    is_plain = not wants_more and inputs.banned is None and inputs.logprobs is None
    if not (is_plain and logits.is_cpu) or any(rule.temperature for rule in inputs.rules):
        return reduce(logits, inputs, allowed).tolist()
    rows = masked(logits, allowed).numpy()
    best = zip(rows, rows.argmax(axis=1).tolist(), strict=True)
    return [[token, *[float(row[token])] * (_WIDTH - 1)] for row, token in best]


class SamplerOutput:
    """The sampled rows of one sequence in one step, which its method takes in order."""

    def __init__(
        self,
        inputs: SamplerInput | None,
        logits: Callable[[int, int], Iterable[Tensor]],
        ready: Sequence[Sequence[float]] | None,
    ) -> None:
        """`ready` holds this sequence's rows of `reduce`, if the whole batch was already sampled."""
        self._inputs = inputs
        self.logits = logits
        """Yields the raw logits from one row up to another, in `[rows, vocab]` chunks."""
        self._ready = ready
        self._next = 0
        self.logprobs: list[RowLogprobs] = []
        """The logprobs of the rows taken so far, if they were requested."""

    def take(self, count: int, allowed: Tensor | None = None) -> list[SampledRow]:
        """Returns the next `count` rows. With `allowed`, `[vocab]`, the first is resampled under that mask."""
        assert self._inputs is not None
        start, self._next = self._next, self._next + count
        rows = [] if allowed is None else self._drawn(start, start + 1, allowed)
        if self._ready is None:
            rows += self._drawn(start + len(rows), self._next, None)
        else:
            rows += self._ready[start + len(rows) : self._next]
        if not all(math.isfinite(row[1]) for row in rows):
            raise MercuryError(NOT_FINITE)
        if (top := self._inputs.logprobs) is not None:
            self.logprobs += (RowLogprobs.read(row[_WIDTH:], NUM_CANDIDATES, top) for row in rows)
        return [SampledRow(int(row[0]), *row[1:_WIDTH]) for row in rows]

    def again(self, index: int, excluded: Sequence[int], allowed: Tensor | None) -> SampledRow:
        """Samples a row that was taken once more, without `excluded`. The first still counts in statistics."""
        assert self._inputs is not None
        (logits,) = self.logits(index, index + 1)
        allowed = (
            torch.ones(logits.shape[1], dtype=torch.bool) if allowed is None else allowed.clone()
        )
        allowed[list(excluded[1:])] = False
        inputs = self._inputs.rows(index, index + 1)._replace(banned=excluded[0])
        (row,) = reduce(logits, inputs, allowed).tolist()
        if (top := inputs.logprobs) is not None:
            self.logprobs[index] = RowLogprobs.read(row[_WIDTH:], NUM_CANDIDATES, top)
        return SampledRow(int(row[0]), *row[1:_WIDTH])

    def _drawn(self, start: int, end: int, allowed: Tensor | None) -> list[Sequence[float]]:
        assert self._inputs is not None
        rows: list[Sequence[float]] = []
        for chunk in self.logits(start, end):
            first = start + len(rows)
            rows += _reduce_to_host(chunk, self._inputs.rows(first, first + len(chunk)), allowed)
        return rows
