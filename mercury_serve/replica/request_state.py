"""Detokenises one request's tokens, applies its stop conditions, and groups the text into timed deliveries."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mercury_engines.models.weights.adapters import Adapter
from mercury_engines.state.request import Limits, ResumeRecord, StepOutput
from mercury_engines.state.sequence import SequenceState
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.replica import ReplicaOutput, ReplicaRequest, RequestStats, TokenLogprob
from mercury_serve.replica.structured_output import CompiledGrammar, TokenTable
from mercury_serve.text.answer import Answer, Detokenizer, StopConditions
from mercury_serve.text.code.checker import CodeChecker

_CHECKPOINT_SECONDS = 2.0
# Each delivery costs CPU time, so beyond this many streams the interval grows in proportion, up to a factor.
_FEW_STREAMS = 12
_MAX_SLICE_FACTOR = 2.5


class RequestState:
    """One request's state in a replica. The event loop makes it; after `start`, the engine thread owns it."""

    def __init__(
        self,
        request: ReplicaRequest,
        deliver: Callable[[ReplicaOutput | ApiError], None],
        slice_seconds: float,
    ) -> None:
        """`deliver` is called on the engine thread, at most once per `slice_seconds` until the answer ends."""
        self.request, self.deliver = request, deliver
        self._slice_seconds, self._arrived = slice_seconds, time.monotonic()
        self.grammar: CompiledGrammar | None = None
        self.adapter: Adapter | None = None

    def delivery_interval(self, num_streams: int) -> float:
        """Returns the seconds between outputs. Unstreamed answers also send some, as failover checkpoints."""
        seconds = self._slice_seconds
        if not self.request.stream:
            return max(seconds, _CHECKPOINT_SECONDS) if seconds else math.inf
        if self.request.realtime:
            return 0.0
        return seconds * min(max(num_streams / _FEW_STREAMS, 1), _MAX_SLICE_FACTOR)

    def start(
        self,
        sequence: SequenceState,
        limits: Limits,
        table: TokenTable,
        has_time: Callable[[int], bool],
    ) -> None:
        """Begins the answer once the engine has admitted the request, replaying any resumed tokens."""
        request, sampling = self.request, self.request.sampling
        self.sequence = sequence
        """The sequence as it first started, which fixes the seed for any restart."""
        rules = StopConditions(
            sequence.max_length - sequence.prompt_length,
            () if sampling.ignore_eos else limits.stop_token_ids,
            request.stop,
            request.stop_token_ids,
            sampling.min_tokens,
            request.keeps_stop,
            request.hidden_stop_tokens,
            request.call_openings,
        )
        preceding = request.prompt if request.continues_prompt else ()
        decode = partial(table.decode, with_control=request.shows_special_tokens)
        detokenizer = Detokenizer(decode, preceding, len(request.healing_prefix))
        self._answer = Answer(detokenizer, rules)
        resumed = request.resume.tokens if request.resume else ()
        code = request.code
        self.review = CodeChecker(code, self._answer, has_time, len(resumed)) if code else None
        self._table = table
        self._start: ResumeRecord | None = replace(sequence.record(), tokens=())
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._rungs: list[str] = []
        self._num_final, self._num_resumed = 0, len(resumed)
        self._characters_sent = request.resume.characters_sent if request.resume else 0
        self._unsent = ""  # Text of the resumed tokens that the lost replica had not yet sent.
        self._push(resumed)
        self._logprobs: list[TokenLogprob] = []
        self._stats: RequestStats | None = None
        self._next_delivery = self._arrived + (0.0 if request.stream else self.delivery_interval(0))

    @property
    def answer(self) -> Answer:
        return self.review.answer if self.review else self._answer

    def add_output(self, step: StepOutput, step_started: float, replica: str) -> None:
        queue_ms = 1000 * (step_started - self._arrived)
        first = self._stats or RequestStats({}, step.cached_prompt_tokens, queue_ms, replica)
        self._stats = first._replace(steps_by_quality=step.steps_by_quality)
        tokens = step.tokens[: self._push(step.tokens)]
        self._rungs += [step.rung] * (len(self._pieces) - len(self._rungs))
        for token, (value, top) in zip(tokens, step.logprobs, strict=False):
            others = tuple((self._table.token_bytes(other), logprob) for other, logprob in top)
            self._logprobs.append(TokenLogprob(self._table.token_bytes(token), value, others))

    def output_if_due(self, step: StepOutput, now: float, num_streams: int) -> ReplicaOutput | None:
        """Returns what is to be delivered after this step, if anything."""
        assert self._stats is not None
        if self.request.probe:
            return self._readings(step, self._stats) if step.finish_reason else None
        reason = self.answer.finish_reason
        if not reason and now < self._next_delivery:
            return None
        draft, masks = self._draft(step) if self.request.shows_drafts and not reason else ("", [])
        if not (reason or draft or any(self._pieces)):
            return None
        report = self.review.report() if self.review and reason else None
        output = ReplicaOutput(
            tuple(self._pieces),
            self._stats,
            reason,
            tuple(self._logprobs),
            draft,
            report,
            tuple(self._tokens),
            self._start,
            tuple(self._rungs),
            self.answer.stop_string,
            masks=masks,
        )
        self._pieces, self._logprobs, self._tokens, self._rungs = [], [], [], []
        self._start = None
        self._next_delivery = now + self.delivery_interval(num_streams)
        return output

    def _draft(self, step: StepOutput) -> tuple[str, list[tuple[int, int]]]:
        """Returns the text that may still change, and where in it each mask's guess starts and ends."""
        tokens = () if self.review and self.review.must_restart else step.unsettled
        text, masks = self.review.unsettled if self.review else "", []
        for index, piece in enumerate(self.answer.preview(tokens)):
            if piece and index in step.masks:
                masks.append((len(text), len(text) + len(piece)))
            text += piece
        return text, masks

    def _readings(self, step: StepOutput, stats: RequestStats) -> ReplicaOutput:
        is_spelt = self.request.sampling.logprobs is not None
        tokens = {score.token for scores in step.readings for score in scores} if is_spelt else ()
        spellings = {token: self._table.token_bytes(token) for token in tokens}
        return ReplicaOutput((), stats, "stop", readings=step.readings, spellings=spellings)

    def _push(self, tokens: Sequence[int]) -> int:
        """Queues the text that becomes final, less what a lost replica sent. Returns how many tokens did so."""
        if self.review:
            pieces = self.review.push(tokens)
            tokens = self.review.tokens[self._num_final :]
        else:
            pieces = self._answer.push(tokens)
        for token, piece in zip(tokens, pieces, strict=False):
            self._unsent += piece[self._characters_sent :]
            self._characters_sent = max(0, self._characters_sent - len(piece))
            self._num_final += 1
            if self._num_final > self._num_resumed:
                self._tokens.append(token)
                self._pieces.append(self._unsent)
                self._unsent = ""
        return len(pieces)
