"""The hooks by which the service acts on every step: a step policy, and structured output constraints.

They keep text and time out of the engine. Torch is not imported, so controllers and simulators can use them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

HIGH = "high"
"""The rung that gives the model's reference output."""


class SequenceView(NamedTuple):
    """What a policy is told about a sequence that is about to take a step."""

    request_id: str
    num_cached: int
    num_generated: int
    max_width: int
    """The most draft tokens that its method, its settings and its remaining length allow."""
    rung: str = HIGH
    """The rung that the request asked for."""
    prices_drafts: bool = False
    """Its drafter weighs each source against the decision's prices, so the width need never be cut."""


@dataclass(frozen=True)
class Decision:
    """A policy's choice for one sequence in the next step."""

    width: int
    """The maximum number of draft tokens. With 0, the step is autoregressive."""
    min_confidence: float = 0.0
    """Drafting stops at the first draft token whose chance of being accepted is below this."""
    rung: str = HIGH
    paused: bool = False
    """The sequence skips this step, but keeps its KV cache pages."""
    tokens_per_second: float = 0.0
    """The batch's throughput, which turns a drafter's time into tokens lost. 0 means unknown."""
    prices: Sequence[float] = ()
    """The tokens lost by verifying each draft token in turn. The last price holds for the rest."""

    def price(self, index: int) -> float:
        """Returns the chance of acceptance at which the draft token at `index` pays for its position."""
        return self.prices[min(index, len(self.prices) - 1)] if self.prices else self.min_confidence


class SequenceStep(NamedTuple):
    """One sequence's share of a step, or its totals over several steps."""

    request_id: str
    rung: str | None
    """None for prefill."""
    tokens: float
    """Tokens filled in, even if masks to their left keep them from being output yet."""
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
    """Positions that were computed only as context for others, and needed no logits."""
    positions: int
    """All positions in the forward pass, including prefill."""
    keys: int
    """The KV cache positions that the forward pass read, summed over its sequences."""
    draft_seconds: float
    pass_seconds: float
    sequences: Sequence[SequenceStep] = ()


class CascadePlan(NamedTuple):
    """A policy's choices for a model whose draft model can write alone."""

    draft_policy: "StepPolicy"
    draft_share: float = 0.5
    """The share of time that the draft model gets while both have work."""
    hand_overs: Sequence[str] = ()
    """The ids of the requests to move to the draft model before the step."""


class StepPolicy(Protocol):
    """Chooses each sequence's width and rung before a step, and is told afterwards what the step cost."""

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        """Returns one decision for each sequence, in order."""

    def observe(self, report: StepReport) -> None:
        return

    def spare_positions(self, taken: int) -> float:
        """Given the positions that other requests take in a step, returns how many background work may add."""
        return math.inf

    def prefill_limit(self, request_id: str) -> float:
        """Returns the most prefill in a step that includes this request's long prompt."""
        return math.inf

    def plan_cascade(self) -> CascadePlan:
        return CascadePlan(self)


class FullWidth(StepPolicy):
    """The default policy, which allows as many draft tokens as the method does."""

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        # It knows no costs, so a drafter that needs a price gets one that rises with the batch, as on a CPU.
        guess = (min(0.9, 0.1 + 0.1 * len(sequences)),)
        return [
            Decision(each.max_width, rung=each.rung, prices=guess if each.prices_drafts else ())
            for each in sequences
        ]


FULL_WIDTH = FullWidth()


class Constraint(Protocol):
    """Follows one sequence's answer token by token, and limits which tokens may come next."""

    def mask(self) -> "Tensor | None":
        """Returns `[vocab]` booleans that are true for the tokens allowed next, or None to allow all."""

    def accept(self, token: int) -> None: ...

    def allows(self, token: int) -> bool:
        """Checks a token that was written before its mask was known. This may be laxer than `mask`."""
        allowed = self.mask()
        return allowed is None or bool(allowed[token])

    def forced(self, drafts: Sequence[int] = ()) -> Sequence[int]:
        """Returns the tokens that would have to follow `drafts`."""
        return ()

    def mask_after(self, drafts: Sequence[int]) -> "Tensor | None":
        """Returns what `mask` would be after `drafts`, `[vocab]`, if that is cheap. It only guides drafting."""
        return None
