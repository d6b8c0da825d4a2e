"""The messages between a gateway and a replica: a `ReplicaRequest` goes in, and `ReplicaOutput`s come back."""

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from mercury_engines import Sampling
from mercury_engines.state.request import FinishReason, Probe, ResumeRecord, Score
from mercury_serve.protocol.formats import Language
from mercury_serve.protocol.objectives import Objectives


class BatchShare(NamedTuple):
    """The part of a batch job that one running row stands for: `rows` rows, to be finished by `due`."""

    rows: float
    due: float  # Wall-clock seconds.


class Grammar(NamedTuple):
    """A structured-output grammar, in llguidance's dialect of Lark."""

    lark: str
    param: str
    """The request field to name in the error if the grammar cannot be followed."""


class ThinkingLimit(NamedTuple):
    """The most tokens that a model may spend on reasoning before it must answer."""

    tokens: int
    has_begun: bool
    """Whether the prompt has already opened the reasoning section."""


@dataclass(frozen=True, kw_only=True)
class CodeTask:
    """Asks the replica to check the code in an answer as it is generated."""

    language: Language
    before: str | None = None
    """The code that the answer continues. None for a chat, where the code must be found in the answer."""
    after: str = ""
    fence: str = ""
    """The Markdown fence that the prompt has left open."""
    is_sound: bool = True
    """False if the prompt's own code is broken, in which case its continuation cannot be judged."""


@dataclass(frozen=True, kw_only=True)
class ReplicaRequest:
    """One generation, already templated and tokenised. An HTTP request makes one for each of its choices."""

    id: str
    prompt: list[int]
    sampling: Sampling
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    """They apply in addition to the model's own stop tokens."""
    keeps_stop: bool = False
    hidden_stop_tokens: Mapping[int, str] = field(default_factory=dict)
    """The spellings of the special tokens in `stop` that an answer's text leaves out."""
    call_openings: tuple[str, ...] = ()
    """The texts that begin a tool call, in which `stop` does not apply."""
    grammar: Grammar | None = None
    thinking: ThinkingLimit | None = None
    code: CodeTask | None = None
    allowed_token_ids: Sequence[int] = ()
    shows_special_tokens: bool = False
    probe: Probe | None = None
    """If set, the replica generates nothing, and sends one output with `readings`."""
    continues_prompt: bool = False
    """Whether the answer continues the prompt's text, in which case a leading space matters."""
    healing_prefix: str = ""
    """Trailing white space cut from the prompt for token healing. It is generated again, but not sent."""
    priority: int = 0
    objectives: Objectives = field(default_factory=Objectives)
    min_quality: str | None = None
    """The lowest rung that an objective may force. None leaves it to the replica's calibration."""
    arrived: float = field(default_factory=time.time)
    """In seconds of the wall clock."""
    sent: float | None = None
    """When the request left for another machine, on the clock that `arrived` was read from."""
    stream: bool = False
    shows_drafts: bool = False
    realtime: bool = False
    background: BatchShare | None = None
    """Set for a batch job's row, which yields to all other requests."""
    resume: ResumeRecord | None = None
    losses: int = 0
    """How many replicas have died while they held this request. `resume` says how far they got."""
    vocabulary: str | None = None
    """Identifies the tokenizer that made the prompt. During a rolling update, a replica may have another."""
    cache_salt: str = ""
    """A hash of the tenant and the body's `cache_salt`. Only requests with equal salts share cached state."""
    tenant: str = ""
    group: str = ""
    """The id that the requests of one HTTP request share."""
    request_id: str | None = None
    """The id of the HTTP request, for the log."""

    def on_this_clock(self) -> "ReplicaRequest":
        """Moves the request's times to the clock of the machine that has just received it."""
        shift = 0.0 if self.sent is None else time.time() - self.sent
        share = self.background and self.background._replace(due=self.background.due + shift)
        return replace(self, arrived=self.arrived + shift, background=share, sent=None)


class RequestStats(NamedTuple):
    """What a request has used so far, and where it runs."""

    steps_by_quality: Mapping[str, int]
    cached_tokens: int = 0
    queue_ms: float = 0.0
    replica: str | None = None


class TokenLogprob(NamedTuple):
    """The logprob of one generated token, with the likeliest alternatives in `top`."""

    token: bytes
    value: float
    top: tuple[tuple[bytes, float], ...]


class CodeReport(NamedTuple):
    """The result of a `CodeTask`. `reopened` counts the times that faulty code was generated again."""

    valid: bool | None
    """None if there was no code that could be checked."""
    reopened: int
    unknown_names: tuple[str, ...]


@dataclass(frozen=True)
class ReplicaOutput:
    """What a request has generated since its previous output. Only `stats` is cumulative."""

    pieces: tuple[str, ...]
    """For each new token, the text that it released. That is empty while text is held back."""
    stats: RequestStats
    finish_reason: FinishReason | None = None
    logprobs: tuple[TokenLogprob, ...] = ()
    unsettled: str = ""
    """The text of the current draft tokens. It is only for display, and may still change."""
    code: CodeReport | None = None
    tokens: tuple[int, ...] = ()
    """The new token ids, one for each piece."""
    start: ResumeRecord | None = None
    """Set in the first output only. Failover adds the later tokens to it to resume the request."""
    rungs: tuple[str, ...] = ()
    """For each piece, the rung of the step that made its token final."""
    stop_string: str | None = None
    readings: Sequence[Sequence[Score]] = ()
    spellings: Mapping[int, bytes] = field(default_factory=dict)
    """The tokens in `readings`, if the request asked for logprobs."""
    masks: Sequence[tuple[int, int]] = ()
    """The start and end of each part of `unsettled` that is only the guess for a mask."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def followed_by(self, later: "ReplicaOutput") -> "ReplicaOutput":
        return replace(
            later,
            pieces=self.pieces + later.pieces,
            logprobs=self.logprobs + later.logprobs,
            tokens=self.tokens + later.tokens,
            start=self.start,
            rungs=self.rungs + later.rungs,
        )


@dataclass(frozen=True, kw_only=True)
class ReplicaStats:
    """A snapshot of one replica, for `/metrics` and `/v1/models`."""

    replica: str
    running: int
    waiting: int
    kv_pages_used: int
    kv_pages: int
    steps: int
    preemptions: int
    rungs: tuple[str, ...]
    """The rungs that the replica's controller may use."""
    calibrated: bool
    demand: float = 0.0
    graph_failures: int = 0
    page_size: int = 0
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()


class Trial(NamedTuple):
    """One answer of an evaluation, with its total cost. `rows` counts rows of logits."""

    text: str
    tokens: int
    steps: int
    seconds: float
    positions: float
    rows: float
    is_cut_off: bool = False


class ReplicaClient(Protocol):
    """How a gateway reaches a model: an async engine in the same process, or Ray Serve replicas."""

    def generate(self, request: ReplicaRequest) -> AsyncGenerator[ReplicaOutput, None]:
        """Yields outputs until one has a `finish_reason`, or raises `ApiError`. Closing it cancels the work."""

    async def is_ready(self) -> bool: ...

    async def stats(self) -> list[ReplicaStats]:
        """Returns a snapshot of each replica that is responding now."""

    async def num_wanted(self) -> int:
        """Returns how many replicas are running or have been asked for."""
