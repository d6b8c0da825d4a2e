"""What happened to one HTTP request, gathered for its log line and its trace."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mercury_serve.protocol.replica import ReplicaOutput, RequestStats


@dataclass
class ChoiceTiming:
    """When one choice was sent to a replica, first produced output, and ended, in wall-clock nanoseconds."""

    choice: int
    started: int = field(default_factory=time.time_ns)
    first_output: int | None = None
    ended: int | None = None
    tokens: int = 0
    stats: RequestStats | None = None

    def observe(self, output: ReplicaOutput) -> None:
        now = time.time_ns()
        self.first_output, self.stats = self.first_output or now, output.stats
        self.tokens += len(output.pieces)
        if output.finish_reason:
            self.ended = now


class FailoverEvent(NamedTuple):
    """A request's move to another replica. `at` is in wall-clock nanoseconds, and `cause` is an error code."""

    at: int
    cause: str
    tokens_kept: int


@dataclass
class RequestContext:
    """What the layers of the gateway record about one HTTP request. The middleware creates and reports it."""

    id: str | None = None
    trace_id: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields for the log line and the trace. They must never hold text that a caller wrote."""
    timings: list[ChoiceTiming] = field(default_factory=list)
    failovers: list[FailoverEvent] = field(default_factory=list)


REQUEST_CONTEXT: ContextVar[RequestContext] = ContextVar("context")


def current_context() -> RequestContext:
    """Returns the current HTTP request's context. Without one, as for a batch row, it returns a throwaway."""
    return REQUEST_CONTEXT.get(None) or RequestContext()
