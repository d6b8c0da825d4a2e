"""Chooses among several drafters, for a model that has no denoiser of its own."""

from collections.abc import Sequence
from dataclasses import replace

from mercury_engines.drafters.base import MAX_DRAFTS, Draft, Drafter, DraftWork
from mercury_engines.hooks import Decision
from mercury_engines.state.sequence import SequenceState

MIN_PRICE = 0.05
"""Where positions are nearly free, a less likely draft still costs the host's time."""


class CompositeDrafter(Drafter):
    """Asks each drafter in turn, and keeps the draft that is expected to gain most."""

    def __init__(self, drafters: Sequence[Drafter], most: int = MAX_DRAFTS) -> None:
        self._drafters = drafters
        self.block_size = min(most, MAX_DRAFTS) if drafters else 0
        self.has_ladder = any(drafter.has_ladder for drafter in drafters)

    def draft(self, works: Sequence[DraftWork]) -> list[Draft]:
        works = [work._replace(decision=_priced(work.decision)) for work in works]
        for drafter in self._drafters:
            works = list(map(_with_better, works, drafter.draft(works)))
        return [work.draft for work in works]

    def release(self, sequence: SequenceState) -> None:
        for drafter in self._drafters:
            drafter.release(sequence)

    def free_pages(self) -> None:
        for drafter in self._drafters:
            drafter.free_pages()

    def forget_answers(self) -> None:
        for drafter in self._drafters:
            drafter.forget_answers()


def _priced(decision: Decision) -> Decision:
    prices = decision.prices or [decision.min_confidence]
    return replace(decision, prices=[max(price, MIN_PRICE) for price in prices])


def _with_better(work: DraftWork, offer: Draft) -> DraftWork:
    price = work.decision.price
    return work._replace(draft=offer) if offer.gain(price) > work.draft.gain(price) else work
