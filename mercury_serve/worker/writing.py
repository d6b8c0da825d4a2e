"""A job that the engine has taken: its tokens become text, which is delivered in slices."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mercury_engines.hooks import HIGH
from mercury_engines.runtime.request import Limits, ResumeRecord, Update
from mercury_engines.runtime.sequence import SequenceState
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.generation import Delta, Job, Tally, TokenLogprob
from mercury_serve.text.answer import Answer, Detokenizer, EndRules
from mercury_serve.text.code.review import Review
from mercury_serve.worker.constraints import Guide
from mercury_serve.worker.token_table import TokenTable


@dataclass(frozen=True)
class Order:
    job: Job
    deliver: Callable[[Delta | ApiError], None]
    """Called on the engine's thread, at most once a slice until the answer ends."""
    slice_seconds: float
    arrived: float
    """On the monotonic clock."""
    guide: Guide | None = None


class Writing:
    def __init__(
        self,
        order: Order,
        sequence: SequenceState,
        limits: Limits,
        table: TokenTable,
        has_time: Callable[[int], bool],
    ) -> None:
        job, sampling = order.job, order.job.sampling
        self.order = order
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
            Detokenizer(table.decode, job.prompt if job.continues_prompt else (), len(job.owed)),
            rules,
        )
        self.review = Review(job.code, self._answer, has_time) if job.code else None
        self._table = table
        self._pieces = self._replay(job.resume) if job.resume else []
        self._logprobs: list[TokenLogprob] = []
        self._tally: Tally | None = None
        self._next_delivery = order.arrived if job.stream else math.inf

    @property
    def answer(self) -> Answer:
        return self.review.answer if self.review else self._answer

    def take(self, update: Update, step_started: float, replica: str) -> None:
        queue_ms = 1000 * (step_started - self.order.arrived)
        first = self._tally or Tally({}, update.cached_prompt_tokens, queue_ms, replica)
        self._tally = first._replace(steps_by_quality=update.steps_by_quality)
        if self.review:
            self._pieces += self.review.push(
                update.tokens, bool(update.steps_by_quality.keys() - {HIGH})
            )
            return
        pieces, spell = self._answer.push(update.tokens), self._table.spell
        self._pieces += pieces
        self._logprobs += (
            TokenLogprob(spell(token), value, tuple((spell(other), odds) for other, odds in top))
            for token, (value, top) in zip(
                update.tokens[: len(pieces)], update.logprobs, strict=False
            )
        )

    def due(self, update: Update, now: float) -> Delta | None:
        """What is to be delivered after this update, if anything."""
        assert self._tally is not None
        job, reason, draft = self.order.job, self.answer.finish_reason, ""
        if not reason and now < self._next_delivery:
            return None
        if job.shows_drafts and not reason:
            guesses = () if self.review and self.review.must_restart else update.unsettled
            draft = (self.review.unsettled if self.review else "") + self.answer.preview(guesses)
        if not (reason or draft or any(self._pieces)):
            return None
        if reason and self.order.guide and self.order.guide.has_cut:
            reason = "length"
        report = self.review.report() if self.review and reason else None
        delta = Delta(
            tuple(self._pieces), self._tally, reason, tuple(self._logprobs), draft, report
        )
        self._pieces, self._logprobs = [], []
        self._next_delivery = now + (0.0 if job.realtime else self.order.slice_seconds)
        return delta

    def _replay(self, record: ResumeRecord) -> list[str]:
        """The resumed tokens' pieces, without the characters that were sent."""
        pieces, skip = [], record.characters_sent
        for piece in (self.review or self._answer).push(record.tokens):
            pieces.append(piece[skip:])
            skip = max(0, skip - len(piece))
        return pieces
