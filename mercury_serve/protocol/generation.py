"""What passes between a gateway and a worker."""

import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mercury_engines import Sampling
from mercury_engines.runtime.request import FinishReason, ResumeRecord


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    prompt: list[int]
    sampling: Sampling
    stop: tuple[str, ...] = ()
    continues_prompt: bool = False
    """The answer goes on from the prompt's text, so a leading space matters."""
    priority: int = 0
    deadline_seconds: float | None = None
    min_quality: str = "high"
    arrived: float = field(default_factory=time.time)
    """By the wall clock, which is the only one that machines share."""
    stream: bool = False
    resume: ResumeRecord | None = None


@dataclass(frozen=True, kw_only=True)
class Ending:
    reason: FinishReason
    completion_tokens: int
    cached_tokens: int
    steps_by_quality: Mapping[str, int]
    queue_ms: float
    replica: str
    deadline_met: bool | None = None
    """Set by the gateway, whose clock saw the request arrive."""


@dataclass(frozen=True)
class Delta:
    text: str
    completion_tokens: int
    """So far, this delta included."""
    ending: Ending | None = None
    unsettled: tuple[int, ...] = ()
    """Token ids guessed for what follows, for display."""

    def followed_by(self, later: "Delta") -> "Delta":
        return Delta(self.text + later.text, later.completion_tokens, later.ending, later.unsettled)


@dataclass(frozen=True, kw_only=True)
class WorkerStats:
    replica: str
    running: int
    waiting: int
    kv_pages_used: int
    kv_pages: int
    steps: int
    preemptions: int
    rungs: tuple[str, ...]
    """Those that its controller may use."""
    calibrated: bool
    demand: float = 0.0


class Trial(NamedTuple):
    """One answer of an evaluation, with what it took in all."""

    text: str
    tokens: int
    steps: int
    seconds: float
    positions: float
    rows: float


class Fleet(Protocol):
    """The workers behind a gateway: one in the same process, or Ray Serve replicas."""

    def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        """Ends with a delta that has an `ending`, or raises `ApiError`. Closing it cancels the job."""

    async def is_ready(self) -> bool: ...

    async def stats(self) -> list[WorkerStats]: ...
