"""What happened to one HTTP request, gathered for its log line and its trace."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mercury_serve.protocol.replica import Delta, Tally


@dataclass
class Run:
    """One choice's time with the fleet, in nanoseconds of the wall clock."""

    choice: int
    started: int = field(default_factory=time.time_ns)
    first: int | None = None
    ended: int | None = None
    tokens: int = 0
    tally: Tally | None = None

    def saw(self, delta: Delta) -> None:
        now = time.time_ns()
        self.first, self.tally = self.first or now, delta.tally
        self.tokens += len(delta.pieces)
        if delta.finish_reason:
            self.ended = now


class Move(NamedTuple):
    """A failover."""

    at: int
    cause: str
    tokens_kept: int


@dataclass
class Trail:
    id: str | None = None
    trace_id: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Never a caller's text."""
    runs: list[Run] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)


TRAIL: ContextVar[Trail] = ContextVar("trail")


def current_trail() -> Trail:
    """Outside a request, as for a batch's row, it is one that nobody reads."""
    return TRAIL.get(None) or Trail()
