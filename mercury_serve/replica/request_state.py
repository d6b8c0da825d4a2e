"""A job that the engine has taken: its tokens become text, which is delivered in slices."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from mercury_engines.models.adapters import Adapter
from mercury_engines.state.request import Limits, ResumeRecord, StepOutput
from mercury_engines.state.sequence import SequenceState
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.replica import ReplicaRequest, RequestOutput, RequestStats, TokenLogprob
from mercury_serve.replica.structured_output import CompiledGrammar, TokenTable
from mercury_serve.text.answer import Answer, Detokenizer, EndRules
from mercury_serve.text.code.review import Review

_CHECKPOINT_SECONDS = 2.0
# Each delivery costs CPU time, so beyond this many streams the slices lengthen in proportion.
_FEW_STREAMS = 12
_MOST_SLICES = 2.5


class RequestState:
    """It is made on the event loop. From `start` on, only the engine thread touches it."""

    def __init__(
        self,
        request: ReplicaRequest,
        deliver: Callable[[RequestOutput | ApiError], None],
        slice_seconds: float,
    ) -> None:
        """`deliver` is called on the engine thread, at most once a slice until the answer ends."""
        self.request, self.deliver = request, deliver
        self._slice_seconds, self._arrived = slice_seconds, time.monotonic()
        self.grammar: CompiledGrammar | None = None
        self.adapter: Adapter | None = None

    def delivery_interval(self, num_streams: int) -> float:
        """An unstreamed answer is also delivered in parts, if it may have to be resumed elsewhere."""
        seconds = self._slice_seconds
        if not self.request.stream:
            return max(seconds, _CHECKPOINT_SECONDS) if seconds else math.inf
        if self.request.realtime:
            return 0.0
        return seconds * min(max(num_streams / _FEW_STREAMS, 1), _MOST_SLICES)

    def start(
        self,
        sequence: SequenceState,
        limits: Limits,
        table: TokenTable,
        has_time: Callable[[int], bool],
    ) -> None:
        job, sampling = self.request, self.request.sampling
        self.sequence = sequence
        """As it first started, which fixes the seed."""
        rules = EndRules(
            sequence.max_length - sequence.prompt_length,
            () if sampling.ignore_eos else limits.stop_token_ids,
            job.stop,
            job.stop_token_ids,
            sampling.min_tokens,
            job.keeps_stop,
        )
        self._answer = Answer(
            Detokenizer(
                table.decode, job.prompt if job.continues_prompt else (), len(job.healing_prefix)
            ),
            rules,
        )
        resumed = job.resume.tokens if job.resume else ()
        self.review = Review(job.code, self._answer, has_time, len(resumed)) if job.code else None
        self._table = table
        self._start: ResumeRecord | None = replace(sequence.record(), tokens=())
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._num_final, self._num_resumed = 0, len(resumed)
        self._characters_sent = job.resume.characters_sent if job.resume else 0
        self._unsent = ""  # Of the resumed tokens' text.
        self._push(resumed)
        self._logprobs: list[TokenLogprob] = []
        self._stats: RequestStats | None = None
        self._next_delivery = self._arrived + (0.0 if job.stream else self.delivery_interval(0))

    @property
    def answer(self) -> Answer:
        return self.review.answer if self.review else self._answer

    def take(self, update: StepOutput, step_started: float, replica: str) -> None:
        queue_ms = 1000 * (step_started - self._arrived)
        first = self._stats or RequestStats({}, update.cached_prompt_tokens, queue_ms, replica)
        self._stats = first._replace(steps_by_quality=update.steps_by_quality)
        count = self._push(update.tokens)
        spell = self._table.spell
        self._logprobs += (
            TokenLogprob(spell(token), value, tuple((spell(other), odds) for other, odds in top))
            for token, (value, top) in zip(update.tokens[:count], update.logprobs, strict=False)
        )

    def due(self, update: StepOutput, now: float, num_streams: int) -> RequestOutput | None:
        """What is to be delivered after this update, if anything."""
        assert self._stats is not None
        job, reason, draft = self.request, self.answer.finish_reason, ""
        if not reason and now < self._next_delivery:
            return None
        if job.shows_drafts and not reason:
            guesses = () if self.review and self.review.must_restart else update.unsettled
            draft = (self.review.unsettled if self.review else "") + self.answer.preview(guesses)
        if not (reason or draft or any(self._pieces)):
            return None
        report = self.review.report() if self.review and reason else None
        delta = RequestOutput(
            tuple(self._pieces),
            self._stats,
            reason,
            tuple(self._logprobs),
            draft,
            report,
            tuple(self._tokens),
            self._start,
        )
        self._pieces, self._logprobs, self._tokens, self._start = [], [], [], None
        self._next_delivery = now + self.delivery_interval(num_streams)
        return delta

    def _push(self, tokens: Sequence[int]) -> int:
        """Queue what becomes final, less what another replica sent. Returns how many tokens did."""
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
