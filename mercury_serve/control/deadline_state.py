"""What the controller knows about each request, and about a replica's queue as a whole."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from mercury_engines.hooks import HIGH

PATIENCE_SECONDS = 30.0
"""A request that gets no step for this long may go first, whatever its priority."""


@dataclass(slots=True, kw_only=True, eq=False)
class DeadlineState:
    """One request's objectives, limits and progress. Times are seconds on the controller's clock."""

    id: str
    tenant: str = ""
    group: str = ""
    """If set, what the choices of one caller's request have in common."""
    arrived: float
    deadline: float = math.inf
    first_token_by: float = math.inf
    """From the TTFT objective."""
    tpot: float = math.inf
    """The objective for the mean seconds per token after the first."""
    quality: str = HIGH
    min_quality: str = HIGH
    priority: int = 0
    prompt_tokens: int
    cached_tokens: int = 0
    draft_cached_tokens: int | None = None
    """The tokens that the draft model's prefix cache holds. None if that model cannot take the request."""
    max_tokens: int
    has_known_length: bool = False
    """The answer's length is known, since nothing but `max_tokens` will end it."""
    is_accepted: bool = False
    """The request came from a lost replica, or found this one idle, so it is run however late it is."""

    # The controller maintains the remaining fields. Rungs are indices into its ladder, best first.
    best: int = 0
    floor: int = 0
    rung: int = 0
    steps_at_rung: float = 0.0
    prefill_left: float = 0.0
    is_throttled: bool = False
    """The prompt is long and has no objective, so it is prefilled only in the time that objectives leave."""
    generated: float = 0.0
    expected: float = 0.0
    """The tokens that an average text would have yielded in the same steps."""
    last_step: float | None = None
    first_token_at: float | None = None
    lead: float = 0.0
    """The seconds by which the answer was ahead of its TPOT objective at `last_step`."""
    asked_score: float = 1.0
    """The quality of the rung that was asked for, relative to `high`."""
    loss: float = 0.0
    """The quality given up by lowering, summed over the tokens."""

    @property
    def due(self) -> float:
        """The time by which the request must have started, to meet any objective."""
        return min(self.deadline, self.first_token_by)

    @property
    def is_paced(self) -> bool:
        """Whether an objective bounds the time of its decoding."""
        return self.deadline < math.inf or self.tpot < math.inf

    @property
    def has_objective(self) -> bool:
        return self.is_paced or self.first_token_by < math.inf

    def has_missed(self, now: float) -> bool:
        first = now if self.first_token_at is None else self.first_token_at
        return now > self.deadline or first > self.first_token_by or self.lead < 0

    def add_tokens(self, tokens: float, now: float) -> None:
        if self.tpot < math.inf and self.first_token_at is not None:
            self.lead += tokens * self.tpot - (now - (self.last_step or now))
        elif self.tpot < math.inf and tokens:
            self.lead = max(0, tokens - 1) * self.tpot
        if tokens and self.first_token_at is None:
            self.first_token_at = now
        self.generated += tokens
        self.last_step = now

    @property
    def rank(self) -> tuple[float, float]:
        """The sort key of the queue: by priority, and then by when it is due. The lowest starts first."""
        return self.priority, min(self.due, self.arrived + PATIENCE_SECONDS)

    def may_pause_for(self, priority: float) -> bool:
        """Whether this request may be paused for one of that priority."""
        return not self.has_objective and self.priority > priority


class QueueState(NamedTuple):
    """A view of all the live requests on a replica, whether running or waiting."""

    size: int
    keys: float
    """Tokens in the KV cache for the sequences of the last step."""
    prefilling: Collection[DeadlineState]
    """The requests that are waiting or still in prefill."""
    without_objective: Collection[DeadlineState]
    slowdown: float
    """The factor by which prefill and the other model have lately slowed decoding."""
    time_share: float = 1.0
    """The share of the replica's time that this model gets, where a draft model also writes alone."""
