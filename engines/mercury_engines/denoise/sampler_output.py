"""What a method asks of the logits, and the few numbers a row that it gets back.

Asking before the pass lets the loop sample a whole batch on the device and copy one small table.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines import kernels
from mercury_engines.denoise.logits_processors import LogitsProcessor, apply_processors
from mercury_engines.denoise.logprobs import RowLogprobs, logprob_table
from mercury_engines.denoise.sampler import Rule, are_candidates, draw, draw_fused, masked
from mercury_engines.errors import MercuryError
from mercury_engines.tensors import beside

NOT_FINITE = "the model produced values that are not finite"
_CANDIDATES = (
    3  # The tokens that may come to be written at a row: its draw, its draft and its stop.
)


class SamplerInput(NamedTuple):
    rules: Sequence[Rule]
    """One for each row that is read."""
    banned: int | None = None
    tempered: bool = False
    measures: Collection[str] = ()
    """Which of `confidence`, `entropy` and `margin` are wanted."""
    drafts: Sequence[int] = ()
    """If their standing is wanted: a token for each row."""
    stops: Sequence[int] = ()
    """If the likeliest of them is wanted: the ids that end an answer."""
    logprobs: int | None = None
    """If `SamplerOutput.odds` is wanted: how many of the likeliest tokens it lists."""
    processors: Sequence[LogitsProcessor | None] = ()
    """If any row's logits are to be altered: how each one's are."""

    def rows(self, start: int, end: int) -> "SamplerInput":
        return self._replace(
            rules=self.rules[start:end],
            drafts=self.drafts[start:end],
            processors=self.processors[start:end],
        )

    @classmethod
    def joined(cls, asks: Sequence["SamplerInput"]) -> "SamplerInput":
        """One method has one banned token, and only rows that measure can tell `tempered`."""
        drafts = [token for ask in asks for token in ask.drafts or [0] * len(ask.rules)]
        processors = [row for ask in asks for row in ask.processors or [None] * len(ask.rules)]
        return cls(
            [rule for ask in asks for rule in ask.rules],
            asks[0].banned,
            any(ask.tempered for ask in asks),
            {name for ask in asks for name in ask.measures},
            drafts if any(ask.drafts for ask in asks) else (),
            max((ask.stops for ask in asks), key=len),
            max((ask.logprobs for ask in asks if ask.logprobs is not None), default=None),
            processors,
        )


class SampledRow(NamedTuple):
    """One row's draw. What was not asked for means nothing."""

    token: int
    best_logit: float
    confidence: float
    entropy: float
    margin: float
    draft_gap: float
    """The draft's logit less the best."""
    draft_is_candidate: float
    """1 if top-k and top-p leave the draft in play."""
    stop: float
    stop_gap: float


_WIDTH = len(SampledRow._fields)


def reduce(logits: Tensor, ask: SamplerInput, allowed: Tensor | None = None) -> Tensor:
    """`[rows, vocab]` to the fields of `SampledRow`, and then any odds. fp32 holds any token id exactly."""
    scores = apply_processors(masked(logits, allowed), ask.processors)
    if kernels.are_available(logits.device):
        fields = draw_fused(scores, ask.rules, ask.banned, ask.tempered)
    else:
        drawn = draw(scores, ask.rules, banned=ask.banned, tempered=ask.tempered)
        fields = {"token": drawn.columns.float(), "best_logit": scores.amax(dim=1)}
        fields |= {name: getattr(drawn, name) for name in ask.measures}
    best, candidates = fields["best_logit"], [fields["token"]] * _CANDIDATES
    if ask.drafts:
        candidates[1] = drafts = beside(scores, ask.drafts)
        fields["draft_gap"] = scores.gather(1, drafts[:, None])[:, 0] - best
        fields["draft_is_candidate"] = are_candidates(scores, ask.rules, drafts).float()
    if ask.stops:
        stops = beside(scores, ask.stops)
        likeliest = scores[:, stops].max(dim=1)
        candidates[2] = stops[likeliest.indices]
        fields.update(stop=candidates[2].float(), stop_gap=likeliest.values - best)
    table = torch.stack([fields.get(name, best) for name in SampledRow._fields], dim=1)
    if ask.logprobs is None:
        return table
    ids = torch.stack([each.long() for each in candidates], dim=1)
    return torch.cat([table, logprob_table(logits, ask.logprobs, ids)], dim=1)


def _reduced_here(logits: Tensor, ask: SamplerInput, allowed: Tensor | None) -> list[list[float]]:
    """`reduce`, copied to the host. A greedy row on a CPU needs only numpy's argmax."""
    wants_more = ask.measures or ask.drafts or ask.stops or ask.processors
    is_plain = not wants_more and ask.banned is None and ask.logprobs is None
    if not (is_plain and logits.is_cpu) or any(rule.temperature for rule in ask.rules):
        return reduce(logits, ask, allowed).tolist()
    rows = masked(logits, allowed).numpy()
    best = zip(rows, rows.argmax(axis=1).tolist(), strict=True)
    return [[token, *[float(row[token])] * (_WIDTH - 1)] for row, token in best]


class SamplerOutput:
    """One sequence's rows, taken in order."""

    def __init__(
        self,
        ask: SamplerInput | None,
        logits: Callable[[int, int], Iterable[Tensor]],
        ready: Sequence[Sequence[float]] | None,
    ) -> None:
        """`ready` holds the rows of `reduce`, where the whole batch was sampled ahead."""
        self._ask = ask
        self.logits = logits
        """The logits from one row up to another, in chunks, for a method that needs them whole."""
        self._ready = ready
        self._next = 0
        self.odds: list[RowLogprobs] = []
        """Of the rows taken so far, if they were asked for."""

    def take(self, count: int, allowed: Tensor | None = None) -> list[SampledRow]:
        """`allowed` masks the first of the rows, which is then drawn again."""
        assert self._ask is not None
        start, self._next = self._next, self._next + count
        rows = [] if allowed is None else self._drawn(start, start + 1, allowed)
        if self._ready is None:
            rows += self._drawn(start + len(rows), self._next, None)
        else:
            rows += self._ready[start + len(rows) : self._next]
        if not all(math.isfinite(row[1]) for row in rows):
            raise MercuryError(NOT_FINITE)
        if (top := self._ask.logprobs) is not None:
            self.odds += (RowLogprobs.read(row[_WIDTH:], _CANDIDATES, top) for row in rows)
        return [SampledRow(int(row[0]), *row[1:_WIDTH]) for row in rows]

    def _drawn(self, start: int, end: int, allowed: Tensor | None) -> list[Sequence[float]]:
        assert self._ask is not None
        rows: list[Sequence[float]] = []
        for chunk in self.logits(start, end):
            first = start + len(rows)
            rows += _reduced_here(chunk, self._ask.rows(first, first + len(chunk)), allowed)
        return rows
