"""What the step loop asks of a decoding method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.denoise.sampler_output import SamplerInput, SamplerOutput
from mercury_engines.hooks import Decision
from mercury_engines.state.sequence import SequenceState


class Needs(NamedTuple):
    """What the scheduler must provide before a sequence's next step."""

    backlog: int
    """Uncached tokens, beyond those of an ordinary step, that must be prefilled first."""
    reserve: int
    """Tokens to hold pages for."""
    reusable: int
    """How many leading tokens may come from the prefix cache."""
    width: int
    """The most positions in an ordinary step."""


class Work(NamedTuple):
    """One sequence's part in a step."""

    sequence: SequenceState
    span: Span
    read: Sequence[int] = ()
    """The rows of the span that need logits. None do in a prefill chunk."""
    rung: str | None = None
    """None for prefill, which is not counted as a step."""
    passes: int = 1
    """Passes of the full model behind this step, drafting included."""
    drafts: int | None = None
    """How many positions were drafted, if drafting was tried."""
    ask: SamplerInput | None = None
    """How to draw the rows that it reads. None for a method that takes their logits whole."""


class Advance(NamedTuple):
    tokens: list[int]
    """Tokens that are now final."""
    num_committed: int = 0
    """How many of the span's first rows have final keys and values."""
    unsettled: Sequence[int] = ()
    """Guesses at what follows, for display. They may all change."""
    stored: Sequence[int] = ()
    """Instead of committing: rows to keep as an approximate cache, never shared and free to rewrite."""


class Method(Protocol):
    block_size: int
    """The positions in one sequence's usual step."""

    def start(self, sequence: SequenceState) -> None:
        """Refuse settings that this method cannot honour, and set the sequence's grid and rung."""

    def needs(self, sequence: SequenceState) -> Needs: ...

    def max_width(self, sequence: SequenceState, rung: str) -> int:
        """The most drafts that the policy may ask for; 0 where the model fixes the width."""

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[Work]:
        """Lay out each sequence's uncached tokens and its open block."""

    def update(self, work: Work, hidden: Tensor, picks: SamplerOutput) -> Advance:
        """Settle a block, given the rows that it asked to read."""


class FixedWidth(ABC):
    """For methods whose model sets the width of a block, so that only the rung is decided."""

    def max_width(self, sequence: SequenceState, rung: str) -> int:
        return 0

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[Work]:
        return [
            self._work(s, decision.rung) for s, decision in zip(sequences, decisions, strict=True)
        ]

    @abstractmethod
    def _work(self, sequence: SequenceState, rung: str) -> Work:
        """An open block goes on at `rung` from this step, if it began at another."""


def context_span(
    sequence: SequenceState, end: int, block: Sequence[int] = (), added: Tensor | None = None
) -> Span:
    """The finished tokens that are not cached yet, up to `end`, and then a block that sees all of itself."""
    start, after = sequence.num_cached, end + len(block)
    until = [*map(sequence.grid.visible_until, range(start, end)), *[after] * len(block)]
    return Span(
        [*sequence.tokens[start:end], *block],
        range(start, after),
        until,
        sequence.pages,
        start,
        added,
        sequence.request.adapter,
    )
