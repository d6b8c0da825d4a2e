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
    """One request's deadline, limits and progress. Times are seconds on the controller's clock."""

    id: str
    arrived: float
    deadline: float = math.inf
    quality: str = HIGH
    min_quality: str = HIGH
    priority: int = 0
    prompt_tokens: int
    cached_tokens: int = 0
    max_tokens: int
    has_known_length: bool = False
    """The answer's length is known, since nothing but `max_tokens` will end it."""
    has_begun: bool = False
    """The request started on a replica that was lost, so it is run to its end however late it is."""

    # The controller maintains the remaining fields. Rungs are indices into its ladder, best first.
    best: int = 0
    floor: int = 0
    rung: int = 0
    steps_at_rung: float = 0.0
    prefill_left: float = 0.0
    is_throttled: bool = False
    """The prompt is long and has no deadline, so it is prefilled only in the time that deadlines leave."""
    generated: float = 0.0
    expected: float = 0.0
    """The tokens that an average text would have yielded in the same steps."""
    last_step: float | None = None

    @property
    def rank(self) -> tuple[float, float]:
        """The sort key of the queue: by priority, and then by deadline. The lowest starts first."""
        return self.priority, min(self.deadline, self.arrived + PATIENCE_SECONDS)

    def may_pause_for(self, priority: float) -> bool:
        """Whether this request may be paused for one of that priority."""
        return self.deadline == math.inf and self.priority > priority


class QueueState(NamedTuple):
    """A view of all the live requests on a replica, whether running or waiting."""

    size: int
    keys: float
    """Tokens in the KV cache for the sequences of the last step."""
    prefilling: Collection[DeadlineState]
    """The requests that are waiting or still in prefill."""
    without_deadline: Collection[DeadlineState]
    slowdown: float
    """The factor by which prefill has lately slowed the other requests' steps."""
