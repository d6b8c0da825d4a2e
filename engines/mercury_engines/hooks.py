"""The two ways in which a service acts on every step, without the engine knowing of text or time.

Free of torch, so that controllers and simulators can import it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

HIGH = "high"
"""The rung that gives the model's reference output."""


class SequenceView(NamedTuple):
    """A sequence that is about to take a step."""

    request_id: str
    num_cached: int
    num_generated: int
    max_width: int
    """The most drafts that its method, its settings and its remaining length allow."""
    rung: str = HIGH
    """What the request asked for."""


@dataclass(frozen=True)
class Decision:
    width: int
    """The most positions to draft; 0 is an autoregressive step."""
    min_confidence: float = 0.0
    """The block is cut at the first draft less likely than this to be kept."""
    rung: str = HIGH
    paused: bool = False
    """The sequence sits this step out, and keeps its pages."""


class SequenceStep(NamedTuple):
    """One sequence's part in a step, or its totals over several."""

    request_id: str
    rung: str | None
    """None for prefill."""
    tokens: float
    """Settled, even if masks to their left keep them from being sent yet."""
    positions: float
    rows: float
    """Positions that needed logits."""
    steps: float = 1


@dataclass(frozen=True)
class StepReport:
    """What a step cost and yielded."""

    drafting_sequences: int
    drafted: int
    accepted: int
    prefill_tokens: int
    """Positions that were computed only as context for others."""
    positions: int
    """All positions in the model's pass, prefill included."""
    keys: int
    """Cached keys that the pass read, summed over its sequences."""
    draft_seconds: float
    pass_seconds: float
    sequences: Sequence[SequenceStep] = ()


class StepPolicy(Protocol):
    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        """One decision for each sequence, in order."""

    def observe(self, report: StepReport) -> None: ...


class FullWidth:
    """Drafts every position that is allowed, whatever it costs."""

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        return [Decision(sequence.max_width, rung=sequence.rung) for sequence in sequences]

    def observe(self, report: StepReport) -> None:
        """There is nothing to learn."""


class Constraint(Protocol):
    """Follows one sequence's answer, token by token, and limits what may come next."""

    def mask(self) -> "Tensor | None":
        """`[vocab]` booleans, true for each token allowed next; None allows all."""

    def accept(self, token: int) -> None: ...

    def allows(self, token: int) -> bool:
        """For a token that was written before its mask was known. It may be laxer than the mask."""
        allowed = self.mask()
        return allowed is None or bool(allowed[token])

    def forced(self, drafts: Sequence[int] = ()) -> Sequence[int]:
        """The tokens that would have to follow `drafts`."""
        return ()

    def mask_after(self, drafts: Sequence[int]) -> "Tensor | None":
        """Advice for a drafter: what `mask` would be after `drafts`, if that is cheap to tell."""
        return None
