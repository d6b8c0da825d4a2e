"""What passes between a gateway and a worker."""

import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from mercury_engines import Sampling
from mercury_engines.state.request import FinishReason, ResumeRecord
from mercury_serve.protocol.formats import Language


class BatchShare(NamedTuple):
    """The part of a job that one of its running rows stands for."""

    rows: float
    due: float
    """By the wall clock."""


class Grammar(NamedTuple):
    lark: str
    """In llguidance's dialect."""
    param: str
    """The field to blame if it cannot be followed."""


class Thinking(NamedTuple):
    """A limit on an answer's reasoning."""

    tokens: int
    has_begun: bool
    """The prompt has opened it."""


@dataclass(frozen=True, kw_only=True)
class CodeTask:
    """The answer holds code to check."""

    language: Language
    before: str | None = None
    """The text that the answer continues. None for a chat, whose code is looked for."""
    after: str = ""
    fence: str = ""
    """The Markdown fence that the prompt has left open."""
    is_sound: bool = True
    """If the prompt's own code is broken, what continues it cannot be judged."""


@dataclass(frozen=True, kw_only=True)
class ReplicaRequest:
    id: str
    prompt: list[int]
    sampling: Sampling
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    """Besides the model's."""
    keeps_stop: bool = False
    grammar: Grammar | None = None
    thinking: Thinking | None = None
    code: CodeTask | None = None
    continues_prompt: bool = False
    """The answer goes on from the prompt's text, so a leading space matters."""
    healing_prefix: str = ""
    """White space cut from the prompt's end, since tokens start with theirs. The answer writes it unseen."""
    priority: int = 0
    deadline_seconds: float | None = None
    min_quality: str | None = None
    """None leaves it to the replica's calibration."""
    arrived: float = field(default_factory=time.time)
    """By the wall clock, which is the only one that machines share."""
    stream: bool = False
    shows_drafts: bool = False
    realtime: bool = False
    background: BatchShare | None = None
    """Set for a batch job's row, which yields to all other requests."""
    resume: ResumeRecord | None = None
    losses: int = 0
    """Replicas that died while they held it."""
    vocabulary: str | None = None
    """Names the tokenizer that made the prompt. During an update, replicas may have another."""
    cache_salt: str = ""
    """Of its tenant and its own `cache_salt`. Nothing that is remembered of it serves a job with another."""
    request_id: str | None = None
    """For the log."""


class RequestStats(NamedTuple):
    """What a job has taken so far."""

    steps_by_quality: Mapping[str, int]
    cached_tokens: int = 0
    queue_ms: float = 0.0
    replica: str | None = None


class TokenLogprob(NamedTuple):
    token: bytes
    value: float
    top: tuple[tuple[bytes, float], ...]


class CodeReport(NamedTuple):
    valid: bool | None
    """None if there was no code that could be checked."""
    reopened: int
    unknown_names: tuple[str, ...]


@dataclass(frozen=True)
class RequestOutput:
    pieces: tuple[str, ...]
    """For each new token of the answer, the text that it released."""
    stats: RequestStats
    finish_reason: FinishReason | None = None
    logprobs: tuple[TokenLogprob, ...] = ()
    unsettled: str = ""
    """A guess at what follows, for display."""
    code: CodeReport | None = None
    tokens: tuple[int, ...] = ()
    """One for each piece."""
    start: ResumeRecord | None = None
    """In a job's first delta: the record to which the tokens add."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def followed_by(self, later: "RequestOutput") -> "RequestOutput":
        return replace(
            later,
            pieces=self.pieces + later.pieces,
            logprobs=self.logprobs + later.logprobs,
            tokens=self.tokens + later.tokens,
            start=self.start,
        )


@dataclass(frozen=True, kw_only=True)
class ReplicaStats:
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


class ReplicaClient(Protocol):
    """The workers behind a gateway: one in the same process, or Ray Serve replicas."""

    def generate(self, job: ReplicaRequest) -> AsyncGenerator[RequestOutput, None]:
        """Ends with a delta that has a `finish_reason`, or raises `ApiError`. Closing it cancels the job."""

    async def is_ready(self) -> bool: ...

    async def stats(self) -> list[ReplicaStats]:
        """Of the workers that answer now."""

    async def num_wanted(self) -> int:
        """Workers that run, or have been asked for."""
