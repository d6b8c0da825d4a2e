"""What the step loop asks of a decoding method."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.hooks import Decision
from mercury_engines.runtime.sequence import SequenceState


class Work(NamedTuple):
    """One sequence's part in a step."""

    sequence: SequenceState
    span: Span
    num_read: int
    """How many of the span's last rows need logits; 0 for a prefill chunk."""
    decision: Decision


class Advance(NamedTuple):
    tokens: list[int]
    """Tokens that are now final."""
    num_committed: int
    """How many of the span's first rows have final keys and values."""
    unsettled: Sequence[int] = ()
    """Guesses at what follows, for display. They may all change."""


class Method(Protocol):
    def max_width(self, sequence: SequenceState) -> int:
        """The most positions that the sequence's next step may open."""

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[Work]:
        """Lay out each sequence's uncached tokens and its open block."""

    def update(self, work: Work, hidden: Tensor, logits: Tensor) -> Advance:
        """Settle a block, given the rows that it asked to read."""
