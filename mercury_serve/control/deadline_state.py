"""Requests as the controller knows them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from mercury_engines.hooks import HIGH

PATIENCE_SECONDS = 30.0
"""A request that gets no step for this long may go first, whatever its priority."""


@dataclass(slots=True, kw_only=True, eq=False)
class DeadlineState:
    """Times are on the controller's clock."""

    id: str
    arrived: float
    deadline: float = math.inf
    quality: str = HIGH
    min_quality: str = HIGH
    priority: int = 0
    prompt_tokens: int
    cached_tokens: int = 0
    max_tokens: int
    fills_limit: bool = False
    """Its length is known, since nothing but `max_tokens` will end it."""
    has_begun: bool = False
    """On a replica that was lost. It is finished, however late."""

    # The rest is the controller's own record. Rungs are indices into its ladder.
    best: int = 0
    floor: int = 0
    rung: int = 0
    steps_at_rung: float = 0.0
    unread: float = 0.0
    gives_way: bool = False
    """Its prompt is long and it has no deadline, so it is read in the time that deadlines leave."""
    generated: float = 0.0
    expected: float = 0.0
    """What an average text would have yielded in the same steps."""
    last_step: float | None = None

    @property
    def rank(self) -> tuple[float, float]:
        """Lower starts sooner: by priority, and then by deadline."""
        return self.priority, min(self.deadline, self.arrived + PATIENCE_SECONDS)

    def yields_to(self, priority: float) -> bool:
        """Whether it may be paused for a request of that priority."""
        return self.deadline == math.inf and self.priority > priority


class QueueState(NamedTuple):
    """All that a replica holds."""

    size: int
    keys: float
    """Cached for the sequences of the last step."""
    unread: Collection[DeadlineState]
    """Those whose prompts are not read yet."""
    untimed: Collection[DeadlineState]
    """Those with no deadline."""
    stretch: float
    """The factor by which reading prompts has lately slowed the others' steps."""
