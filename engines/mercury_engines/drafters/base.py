"""The interface between speculative decoding and a source of draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mercury_engines.backends.base import Backend
from mercury_engines.hooks import Decision
from mercury_engines.models.model import Model
from mercury_engines.state.pages import PageAllocator
from mercury_engines.state.request import Limits
from mercury_engines.state.sequence import SequenceState

MAX_DRAFTS = 16


class LoadedModel(NamedTuple):
    """What a drafter may be built from."""

    model: Model
    backend: Backend
    allocator: PageAllocator
    limits: Limits
    draft_model: "LoadedModel | None" = None


@dataclass
class Draft:
    """Draft tokens, each with its chance of being accepted."""

    tokens: list[int] = field(default_factory=list)
    survivals: list[float] = field(default_factory=list)
    """For each token, the probability that it and all before it are accepted."""
    kinds: list[Hashable] = field(default_factory=list)
    """For each token, what `AcceptanceRates` counts it under, or None."""
    num_exact: int = 0
    """How many tokens, from the first, no rung may accept as near misses."""

    @property
    def survival(self) -> float:
        return self.survivals[-1] if self.survivals else 1.0

    def add(self, token: int, chance: float = 1.0, kind: Hashable = None) -> None:
        self.survivals.append(self.survival * chance)
        self.tokens.append(token)
        self.kinds.append(kind)

    def exact_start(self, count: int) -> "Draft":
        """Returns a copy of the first tokens, which are accepted only if right, and are not counted again."""
        return Draft(self.tokens[:count], self.survivals[:count], [None] * count, count)

    def gain(self, price: Callable[[int], float]) -> float:
        """Returns the expected tokens gained, if verifying the draft token at an index costs `price` tokens."""
        return sum(survival - price(index) for index, survival in enumerate(self.survivals))


class DraftWork(NamedTuple):
    """What a drafter is asked for one sequence. The decision's width is at least 1."""

    sequence: SequenceState
    decision: Decision
    draft: Draft
    """The best draft that another drafter has offered, which this one may go on from, or must beat."""


class Drafter(ABC):
    """Proposes the draft tokens that speculative decoding verifies."""

    block_size = MAX_DRAFTS
    """The number of draft tokens that it is designed for. It can produce one more."""
    full_passes = 0
    """The forward passes of the full model that drafting takes."""
    settings: Sequence[str] = ("block_size",)
    """The method-specific fields of `Sampling` that it honours."""
    has_ladder = True
    """Lower rungs may accept some of its drafts although the model would have written another token."""

    @classmethod
    def for_model(cls, loaded: LoadedModel) -> "Drafter | None":
        """Returns the drafter, or None if this model has no use for it."""
        return cls()

    @abstractmethod
    def draft(self, works: Sequence[DraftWork]) -> list[Draft]:
        """Returns a new draft for each work. None may hold one of its sequence's `undraftable` tokens."""

    def release(self, sequence: SequenceState) -> None:
        """Called whenever a sequence leaves the batch, whether it ended, was cancelled or was preempted."""
        return

    def free_pages(self) -> None:
        """Gives up the pages that it holds in a draft model's KV cache."""
        return

    def forget_answers(self) -> None:
        """Drops what it keeps of the answers that have ended."""
        return


def drafts_for(
    drafter: Drafter, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
) -> list[Draft]:
    """Returns each sequence's draft, which is empty where the decision allows none."""
    works = [DraftWork(s, d, Draft()) for s, d in zip(sequences, decisions, strict=True) if d.width]
    drafts = iter(drafter.draft(works) if works else ())
    return [next(drafts) if decision.width else Draft() for decision in decisions]
