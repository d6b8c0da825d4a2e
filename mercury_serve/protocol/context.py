"""What happened to one HTTP request, gathered for its log line and its trace."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mercury_serve.protocol.replica import RequestOutput, RequestStats


@dataclass
class ChoiceTiming:
    """One choice's time with the fleet, in nanoseconds of the wall clock."""

    choice: int
    started: int = field(default_factory=time.time_ns)
    first: int | None = None
    ended: int | None = None
    tokens: int = 0
    stats: RequestStats | None = None

    def saw(self, delta: RequestOutput) -> None:
        now = time.time_ns()
        self.first, self.stats = self.first or now, delta.stats
        self.tokens += len(delta.pieces)
        if delta.finish_reason:
            self.ended = now


class FailoverEvent(NamedTuple):
    """A failover."""

    at: int
    cause: str
    tokens_kept: int


@dataclass
class RequestContext:
    id: str | None = None
    trace_id: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Never a caller's text."""
    runs: list[ChoiceTiming] = field(default_factory=list)
    failovers: list[FailoverEvent] = field(default_factory=list)


REQUEST_CONTEXT: ContextVar[RequestContext] = ContextVar("context")


def current_context() -> RequestContext:
    """Outside a request, as for a batch's row, it is one that nobody reads."""
    return REQUEST_CONTEXT.get(None) or RequestContext()
