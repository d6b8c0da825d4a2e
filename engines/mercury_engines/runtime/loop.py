"""The step loop: continuous batching over any back end and any method."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.denoise.method import Advance, Method, Work
from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.hooks import Decision, FullWidth, SequenceView, StepPolicy, StepReport
from mercury_engines.runtime.pages import PageAllocator
from mercury_engines.runtime.request import Limits, Request, ResumeRecord, Update
from mercury_engines.runtime.scheduler import Scheduler
from mercury_engines.runtime.sequence import SequenceState

LOGIT_ROWS = 64
"""Logits are made for about this many rows at a time, however large the batch."""


class StepLoop:
    """Not thread-safe: one thread adds, aborts and steps."""

    def __init__(
        self,
        backend: Backend,
        method: Method,
        limits: Limits,
        model_fingerprint: str,
        *,
        max_sequences: int,
        chunk_size: int,
    ) -> None:
        self.backend = backend
        self.method = method
        self.limits = limits
        self.model_fingerprint = model_fingerprint
        self.policy: StepPolicy = FullWidth()
        allocator = PageAllocator(backend.pool.num_pages, backend.pool.page_size)
        self.scheduler = Scheduler(allocator, max_sequences, chunk_size)
        self._arrivals = count()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        if self.scheduler.find(request.id):
            raise RequestError(f"request id {request.id!r} is in use", "id")
        self.scheduler.add(
            SequenceState(request, self.limits, self.model_fingerprint, next(self._arrivals))
        )

    def abort(self, request_id: str) -> ResumeRecord | None:
        """Drop a request and free its pages. Returns where it stood, or None if it had ended."""
        sequence = self.scheduler.find(request_id)
        if sequence is None:
            return None
        self.scheduler.remove(sequence)
        return sequence.record()

    @torch.inference_mode()
    def step(self) -> list[Update]:
        """One pass of the model, with an update for every request that took part."""
        shares = self.scheduler.schedule()
        if not shares:
            return []
        started = time.perf_counter()
        batch = self._plan(shares)
        planned = time.perf_counter()
        activations = self.backend.forward([work.span for work in batch])
        outcomes = list(self._settle(batch, activations))
        self._commit(batch, outcomes, activations.kv)
        updates = [self._emit(work, outcome) for work, outcome in zip(batch, outcomes, strict=True)]
        self.policy.observe(
            _report(batch, updates, planned - started, time.perf_counter() - planned)
        )
        return updates

    def _plan(self, shares: Sequence[tuple[SequenceState, int]]) -> list[Work]:
        """Open blocks for sequences whose prompt ends in this step or has ended; chunks for the rest."""
        ready = [sequence for sequence, size in shares if size == sequence.num_uncached]
        views = [
            SequenceView(s.request.id, s.num_cached, s.num_generated, self.method.max_width(s))
            for s in ready
        ]
        decisions = [
            replace(
                wish,
                width=self.scheduler.affordable_width(sequence, min(wish.width, view.max_width)),
            )
            for sequence, view, wish in zip(ready, views, self.policy.decide(views), strict=True)
        ]
        return self.method.open_blocks(ready, decisions) + [
            Work(s, Span.causal(s.uncached[:size], s.pages, s.num_cached), 0, Decision(0))
            for s, size in shares
            if size < s.num_uncached
        ]

    def _settle(
        self, batch: Sequence[Work], activations: Activations
    ) -> Iterator[Advance | MercuryError]:
        ends = list(accumulate(len(work.span.tokens) for work in batch))
        # A sum is finite only if its terms are. One NaN in the pool would spread to other requests.
        finite = (activations.hidden.sum(dim=1) + activations.kv.sum(dim=1)).isfinite().tolist()
        per_chunk = max(1, LOGIT_ROWS // max(1, *(work.num_read for work in batch)))
        for first in range(0, len(batch), per_chunk):
            chunk = list(zip(batch, ends, strict=True))[first : first + per_chunk]
            hidden = activations.hidden[
                [row for work, end in chunk for row in range(end - work.num_read, end)]
            ]
            logits = self.backend.head(hidden) if len(hidden) else hidden
            row = 0
            for work, end in chunk:
                rows = slice(row, row := row + work.num_read)
                if all(finite[end - len(work.span.tokens) : end]):
                    yield self._update(work, hidden[rows], logits[rows])
                else:
                    yield MercuryError("the model produced values that are not finite")

    def _update(self, work: Work, hidden: Tensor, logits: Tensor) -> Advance | MercuryError:
        if not work.num_read:
            return Advance([], len(work.span.tokens))
        work.sequence.steps_by_quality[work.decision.rung] += 1
        try:
            return self.method.update(work, hidden, logits)
        except MercuryError as error:
            return error

    def _commit(
        self, batch: Sequence[Work], outcomes: Sequence[Advance | MercuryError], kv: Tensor
    ) -> None:
        size = self.backend.pool.page_size
        rows: list[int] = []
        slots: list[int] = []
        first = 0
        for (_, span, _, _), outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Advance):
                rows += range(first, first + outcome.num_committed)
                keys = range(span.num_cached, span.num_cached + outcome.num_committed)
                slots += (span.pages[key // size] * size + key % size for key in keys)
            first += len(span.tokens)
        if rows:
            self.backend.pool.commit(kv[rows], slots)

    def _emit(self, work: Work, outcome: Advance | MercuryError) -> Update:
        sequence = work.sequence
        if isinstance(outcome, MercuryError):
            self.scheduler.remove(sequence)
            return sequence.update([], error=outcome)
        tokens = sequence.append(outcome.tokens)
        start = sequence.num_cached
        sequence.num_cached = min(start + outcome.num_committed, len(sequence.tokens) - 1)
        self.scheduler.allocator.publish(
            sequence.pages, sequence.tokens, start, sequence.num_cached
        )
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        return sequence.update(tokens, outcome.unsettled)


def _report(
    batch: Sequence[Work], updates: Sequence[Update], draft_seconds: float, pass_seconds: float
) -> StepReport:
    return StepReport(
        drafting_sequences=sum(work.decision.width > 0 for work in batch),
        drafted=sum(max(0, work.num_read - 1) for work in batch),
        accepted=sum(max(0, len(update.tokens) - 1) for update in updates),
        prefill_tokens=sum(len(work.span.tokens) - work.num_read for work in batch),
        positions=sum(len(work.span.tokens) for work in batch),
        keys=sum(work.span.num_cached for work in batch),
        draft_seconds=draft_seconds,
        pass_seconds=pass_seconds,
    )
