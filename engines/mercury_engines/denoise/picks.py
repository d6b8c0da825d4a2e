"""What a method asks of the logits, and the few numbers a row that it gets back.

Asking before the pass lets the loop sample a whole batch on the device and copy one small table.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines.denoise.odds import Odds, odds_of
from mercury_engines.denoise.sampler import Rule, are_candidates, draw, masked
from mercury_engines.denoise.steering import Steer
from mercury_engines.errors import MercuryError
from mercury_engines.tensors import beside

NOT_FINITE = "the model produced values that are not finite"


class Ask(NamedTuple):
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
    """If `Picks.odds` is wanted: how many of the likeliest tokens it lists."""

    def rows(self, start: int, end: int) -> "Ask":
        return self._replace(rules=self.rules[start:end], drafts=self.drafts[start:end])

    @classmethod
    def joined(cls, asks: Sequence["Ask"]) -> "Ask":
        """One method has one banned token, and only rows that measure can tell `tempered`."""
        drafts = [token for ask in asks for token in ask.drafts or [0] * len(ask.rules)]
        return cls(
            [rule for ask in asks for rule in ask.rules],
            asks[0].banned,
            any(ask.tempered for ask in asks),
            {name for ask in asks for name in ask.measures},
            drafts if any(ask.drafts for ask in asks) else (),
            max((ask.stops for ask in asks), key=len),
        )


class Pick(NamedTuple):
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


def reduce(logits: Tensor, ask: Ask) -> Tensor:
    """`[rows, vocab]` to the fields of `Pick`, in fp32, which holds any token id exactly."""
    drawn = draw(logits, ask.rules, banned=ask.banned, tempered=ask.tempered)
    best = logits.amax(dim=1)
    fields = {"token": drawn.columns.float()} | {n: getattr(drawn, n) for n in ask.measures}
    if ask.drafts:
        drafts = beside(logits, ask.drafts)
        fields["draft_gap"] = logits.gather(1, drafts[:, None])[:, 0] - best
        fields["draft_is_candidate"] = are_candidates(logits, ask.rules, drafts).float()
    if ask.stops:
        stops = beside(logits, ask.stops)
        likeliest = logits[:, stops].max(dim=1)
        fields.update(stop=stops[likeliest.indices].float(), stop_gap=likeliest.values - best)
    return torch.stack([fields.get(name, best) for name in Pick._fields], dim=1)


def _reduced_here(logits: Tensor, ask: Ask) -> list[list[float]]:
    """`reduce`, copied to the host. A greedy row on a CPU needs only numpy's argmax."""
    wants_more = ask.measures or ask.drafts or ask.stops or ask.banned is not None
    if wants_more or not logits.is_cpu or any(rule.temperature for rule in ask.rules):
        return reduce(logits, ask).tolist()
    rows = logits.numpy()
    best = zip(rows, rows.argmax(axis=1).tolist(), strict=True)
    return [[token, *[float(row[token])] * (len(Pick._fields) - 1)] for row, token in best]


class Picks:
    """One sequence's rows, taken in order."""

    def __init__(
        self,
        ask: Ask | None,
        logits: Callable[[int, int], Iterable[Tensor]],
        ready: Sequence[Sequence[float]] | None,
    ) -> None:
        """`ready` holds the rows of `reduce`, where the whole batch was sampled ahead."""
        self._ask = ask
        self.logits = logits
        """The logits from one row up to another, in chunks, for a method that needs them whole."""
        self._ready = ready
        self._next = 0
        self.odds: list[Odds] = []
        """Of the rows taken so far, if they were asked for."""

    def take(
        self, count: int, allowed: Tensor | None = None, steer: Steer | None = None
    ) -> list[Pick]:
        """`allowed` masks the first of the rows, and `steer` alters all. Those are drawn again."""
        assert self._ask is not None
        start, self._next = self._next, self._next + count
        rows = [] if allowed is None else self._drawn(start, start + 1, start, allowed, steer)
        if self._ready is None or steer or self._ask.logprobs is not None:
            rows += self._drawn(start + len(rows), self._next, start, None, steer)
        else:
            rows += self._ready[start + len(rows) : self._next]
        if not all(math.isfinite(row[1]) for row in rows):
            raise MercuryError(NOT_FINITE)
        return [Pick(int(token), *rest) for token, *rest in rows]

    def _drawn(
        self, start: int, end: int, origin: int, allowed: Tensor | None, steer: Steer | None
    ) -> list[Sequence[float]]:
        assert self._ask is not None
        rows: list[Sequence[float]] = []
        for chunk in self.logits(start, end):
            first = start + len(rows)
            ask, scores = self._ask.rows(first, first + len(chunk)), masked(chunk, allowed)
            drawn = _reduced_here(steer(scores, first - origin) if steer else scores, ask)
            if ask.logprobs is not None:
                candidates = [
                    (int(row[0]), *ask.drafts[at : at + 1], *ask.stops)
                    for at, row in enumerate(drawn)
                ]
                self.odds += odds_of(chunk, ask.logprobs, candidates)
            rows += drawn
        return rows
