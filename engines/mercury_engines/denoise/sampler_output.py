"""The sampler's input, which a method prepares, and its output, which is a few numbers for each row.

Preparing the input before the forward pass lets the loop sample a batch on the device and copy one small table.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines import kernels
from mercury_engines.denoise.credit import Credits, credited
from mercury_engines.denoise.logits_processors import LogitsProcessor, apply_processors
from mercury_engines.denoise.logprobs import RowLogprobs, logprob_table
from mercury_engines.denoise.sampler import RowSampling, are_candidates, draw, draw_fused, masked
from mercury_engines.errors import MercuryError
from mercury_engines.tensors import to_device_of

NOT_FINITE = "the model produced values that are not finite"
_CANDIDATES = 2  # A row may be written as its sample or as its draft token.


class SamplerInput(NamedTuple):
    """How to sample some rows of logits, and which statistics to return for them."""

    rules: Sequence[RowSampling]
    """One for each row. `banned` and `tempered` are as in `draw`."""
    banned: int | None = None
    tempered: bool = False
    measures: Collection[str] = ()
    """Which of `confidence`, `entropy` and `margin` are wanted."""
    drafts: Sequence[int] = ()
    """A draft token for each row, if the draft tokens are to be scored."""
    logprobs: int | None = None
    """How many top tokens `SamplerOutput.logprobs` lists, or None if no logprobs are wanted."""
    processors: Sequence[LogitsProcessor | None] = ()
    """A logits processor or None for each row. This may be empty if no row has one."""
    credits: Sequence[Credits | None] = ()
    """Likewise for credit decoding."""

    def rows(self, start: int, end: int) -> "SamplerInput":
        rules, drafts = self.rules[start:end], self.drafts[start:end]
        processors, credits = self.processors[start:end], self.credits[start:end]
        return self._replace(rules=rules, drafts=drafts, processors=processors, credits=credits)

    @classmethod
    def joined(cls, parts: Sequence["SamplerInput"]) -> "SamplerInput":
        """Concatenates inputs. A method bans one token for all, and `tempered` affects only the measures."""
        drafts = [token for part in parts for token in part.drafts or [0] * len(part.rules)]
        processors = [row for part in parts for row in part.processors or [None] * len(part.rules)]
        return cls(
            [rule for part in parts for rule in part.rules],
            parts[0].banned,
            any(part.tempered for part in parts),
            {name for part in parts for name in part.measures},
            drafts if any(part.drafts for part in parts) else (),
            max((part.logprobs for part in parts if part.logprobs is not None), default=None),
            processors,
            [row for part in parts for row in part.credits or [None] * len(part.rules)],
        )


class SampledRow(NamedTuple):
    """One row's sampled token and statistics. Fields that were not requested hold meaningless values."""

    token: int
    best_logit: float
    confidence: float
    entropy: float
    margin: float
    draft_gap: float
    """The draft token's logit minus the best logit."""
    draft_is_candidate: float
    """1 if top-k and top-p keep the draft token."""
    favourite: float
    """For credit decoding, the likeliest token before credit, which gained `credit`."""
    credit: float


_WIDTH = len(SampledRow._fields)


def reduce(logits: Tensor, inputs: SamplerInput, allowed: Tensor | None = None) -> Tensor:
    """Samples `[rows, vocab]` logits, masked by `[vocab]` booleans, into an fp32 table, `[rows, fields]`.

    The columns are the fields of `SampledRow`, and then any `logprob_table`. fp32 holds any token id exactly.
    """
    scores = apply_processors(masked(logits, allowed), inputs.processors)
    fields = {}
    if any(row is not None for row in inputs.credits):
        scores, fields["favourite"], fields["credit"] = credited(scores, inputs.credits)
    if kernels.are_available(logits.device):
        fields |= draw_fused(scores, inputs.rules, inputs.banned, inputs.tempered)
    else:
        drawn = draw(scores, inputs.rules, banned=inputs.banned, tempered=inputs.tempered)
        fields |= {"token": drawn.columns.float(), "best_logit": scores.amax(dim=1)}
        fields |= {name: getattr(drawn, name) for name in inputs.measures}
    best, candidates = fields["best_logit"], [fields["token"]] * _CANDIDATES
    if inputs.drafts:
        candidates[1] = drafts = to_device_of(scores, inputs.drafts)
        fields["draft_gap"] = scores.gather(1, drafts[:, None])[:, 0] - best
        fields["draft_is_candidate"] = are_candidates(scores, inputs.rules, drafts).float()
    table = torch.stack([fields.get(name, best) for name in SampledRow._fields], dim=1)
    if inputs.logprobs is None:
        return table
    ids = torch.stack([each.long() for each in candidates], dim=1)
    return torch.cat([table, logprob_table(logits, inputs.logprobs, ids)], dim=1)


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
            self.logprobs += (RowLogprobs.read(row[_WIDTH:], _CANDIDATES, top) for row in rows)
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
            self.logprobs[index] = RowLogprobs.read(row[_WIDTH:], _CANDIDATES, top)
        return SampledRow(int(row[0]), *row[1:_WIDTH])

    def _drawn(self, start: int, end: int, allowed: Tensor | None) -> list[Sequence[float]]:
        assert self._inputs is not None
        rows: list[Sequence[float]] = []
        for chunk in self.logits(start, end):
            first = start + len(rows)
            rows += _reduce_to_host(chunk, self._inputs.rows(first, first + len(chunk)), allowed)
        return rows
