"""The step loop: continuous batching over any back end and any method."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend
from mercury_engines.backends.memory import LOGIT_ROWS
from mercury_engines.denoise.method import Advance, Method, Work, context_span
from mercury_engines.denoise.sampler_output import NOT_FINITE, SamplerOutput
from mercury_engines.devices import Gpu
from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.hooks import FullWidth, SequenceStep, SequenceView, StepPolicy, StepReport
from mercury_engines.models.adapters import Adapter
from mercury_engines.runtime.adapter_cache import AdapterCache
from mercury_engines.runtime.logits import first_rows, read_pass
from mercury_engines.runtime.out_of_memory import in_halves, is_out_of_memory
from mercury_engines.runtime.pages import PageAllocator
from mercury_engines.runtime.scheduler import Scheduler
from mercury_engines.state.request import EngineRequest, Limits, ResumeRecord, StepOutput
from mercury_engines.state.sequence import SequenceState

logger = logging.getLogger(__name__)

Outcome = Advance | MercuryError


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
        resident_pages: int | None = None,
        max_positions: int | None = None,
        max_span: int | None = None,
        adapters: AdapterCache | None = None,
        holds_scores: bool = False,
        gpus: Sequence[Gpu] = (),
    ) -> None:
        """A pass holds at most `max_positions` besides prefill, and `max_span` of one sequence.

        A back end that `holds_scores` needs memory for every pair of a query and a key.
        """
        self._adapters = adapters
        self._gpus, self._gpus_respond = gpus, True
        self._max_span = max_span
        self.backend = backend
        self.method = method
        self.limits = limits
        self.model_fingerprint = model_fingerprint
        self.policy: StepPolicy = FullWidth()
        allocator = PageAllocator(
            backend.kv_cache.num_pages, backend.kv_cache.page_size, resident_pages
        )
        self.scheduler = Scheduler(
            allocator,
            method.needs,
            max_sequences,
            chunk_size,
            max_positions,
            holds_scores,
            adapters.capacity if adapters else 0,
        )
        self._logit_rows = min(LOGIT_ROWS, chunk_size)
        self._arrivals = count()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def is_alive(self) -> bool:
        """False once no step can ever succeed again. Safe to ask from any thread."""
        return self._gpus_respond and self.backend.is_alive

    def add(self, request: EngineRequest) -> SequenceState:
        if self.scheduler.find(request.id):
            raise RequestError(f"request id {request.id!r} is in use", "id")
        if request.sampling.adapter is not None and request.adapter is None:
            request = replace(request, adapter=self.adapter(request.sampling.adapter))
        sequence = SequenceState(request, self.limits, self.model_fingerprint, next(self._arrivals))
        self.method.start(sequence)
        digest = request.adapter.digest if request.adapter else ""
        sequence.grid = replace(sequence.grid, adapter=digest, cache_salt=request.cache_salt)
        self.scheduler.add(sequence)
        return sequence

    def adapter(self, name: str) -> Adapter:
        """It may have to be read. Unlike the rest, this is safe to call from any thread."""
        if self._adapters is None:
            raise RequestError("this model was loaded without adapters", "adapter")
        return self._adapters.get(name)

    def abort(self, request_id: str) -> ResumeRecord | None:
        """Drop a request and free its pages. Returns where it stood, or None if it had ended."""
        sequence = self.scheduler.find(request_id)
        if sequence is None:
            return None
        self.scheduler.remove(sequence)
        return sequence.record()

    @torch.inference_mode()
    def step(self) -> list[StepOutput]:
        """One pass of the model, with an update for every request that took part."""
        try:
            return self._step()
        except Exception:
            self._gpus_respond = all(gpu.responds() for gpu in self._gpus)
            raise

    def _step(self) -> list[StepOutput]:
        ready, chunks = self.scheduler.schedule()
        if not (ready or chunks):
            return []
        started = time.perf_counter()
        refused: list[StepOutput] = []
        try:
            batch = self._open_blocks(ready) + [_prefill(*chunk) for chunk in chunks]
            batch, refused = self._refuse_oversize(batch)
            if not batch:
                return refused
            planned, before = time.perf_counter(), [work.sequence.progress for work in batch]
            activations = self.backend.forward([work.span for work in batch])
        except Exception as error:
            return refused + self._retreat(error, [*ready, *(sequence for sequence, _ in chunks)])
        head = partial(in_halves, self.backend.head)
        outcomes = list(
            map(self._update, batch, read_pass(head, batch, activations, self._logit_rows))
        )
        self._commit(batch, outcomes, activations.kv)
        updates = [self._emit(work, outcome) for work, outcome in zip(batch, outcomes, strict=True)]
        self.policy.observe(
            _report(batch, updates, before, planned - started, time.perf_counter() - planned)
        )
        return refused + updates

    def _retreat(self, error: Exception, sequences: Sequence[SequenceState]) -> list[StepOutput]:
        """Nothing was committed, so the next step does the same work in a smaller pass."""
        if not is_out_of_memory(error) or not self.backend.is_alive:
            raise error
        if self.scheduler.shrink():
            logger.warning("A step ran out of memory, and is tried again smaller")
            return []
        failure = MercuryError("there is not enough memory for this request, even alone in a step")
        for sequence in sequences:
            self.scheduler.remove(sequence)
        return [sequence.update([], error=failure) for sequence in sequences]

    def _open_blocks(self, ready: Sequence[SequenceState]) -> list[Work]:
        widest = self.method.max_width
        views = [
            SequenceView(s.request.id, s.num_cached, s.num_generated, widest(s, s.rung), s.rung)
            for s in ready
        ]
        stepping, decisions = [], []
        for sequence, wish in zip(ready, self.policy.decide(views), strict=True):
            if not wish.paused:
                width = self.scheduler.affordable_width(
                    sequence, min(wish.width, widest(sequence, wish.rung))
                )
                stepping.append(sequence)
                decisions.append(replace(wish, width=width))
        return self.method.open_blocks(stepping, decisions)

    def _refuse_oversize(self, batch: list[Work]) -> tuple[list[Work], list[StepOutput]]:
        most = self._max_span
        if most is None:
            return batch, []
        error = RequestError(
            f"this back end takes at most {most} positions of one sequence in a pass; "
            "shorten the request or its blocks, or use back end torch",
            code="context_length_exceeded",
        )
        refused = [self._emit(work, error) for work in batch if len(work.span.tokens) > most]
        return [work for work in batch if len(work.span.tokens) <= most], refused

    def _update(self, work: Work, read: tuple[Tensor, SamplerOutput] | None) -> Outcome:
        if read is None:
            return MercuryError(NOT_FINITE)
        if not work.read:
            return Advance([], len(work.span.tokens))
        try:
            advance = self.method.update(work, *read)
        except MercuryError as error:
            return error
        if work.rung:
            work.sequence.steps_by_quality[work.rung] += work.passes
        return advance

    def _commit(self, batch: Sequence[Work], outcomes: Sequence[Outcome], kv: Tensor) -> None:
        size = self.backend.kv_cache.page_size
        rows: list[int] = []
        slots: list[int] = []
        for work, first, outcome in zip(batch, first_rows(batch), outcomes, strict=True):
            if isinstance(outcome, Advance):
                kept, span = outcome.stored or range(outcome.num_committed), work.span
                rows += (first + row for row in kept)
                keys = range(span.num_cached, span.num_cached + len(kept))
                slots += (span.pages[key // size] * size + key % size for key in keys)
        if rows:
            self.backend.kv_cache.commit(kv, slots, rows)

    def _emit(self, work: Work, outcome: Outcome) -> StepOutput:
        sequence = work.sequence
        if isinstance(outcome, MercuryError):
            self.scheduler.remove(sequence)
            return sequence.update([], error=outcome)
        tokens = sequence.append(outcome.tokens)
        start = sequence.num_cached
        sequence.num_cached += outcome.num_committed
        self.scheduler.allocator.publish(
            sequence.pages, sequence.tokens, start, sequence.num_cached, sequence.grid
        )
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        return sequence.update(tokens, outcome.unsettled)


def _prefill(sequence: SequenceState, size: int) -> Work:
    """A chunk of about `size` tokens: it must reach as far as its last token sees."""
    return Work(
        sequence,
        context_span(sequence, sequence.grid.visible_until(sequence.num_cached + size - 1)),
    )


def _report(
    batch: Sequence[Work],
    updates: Sequence[StepOutput],
    progress_before: Sequence[float],
    draft_seconds: float,
    pass_seconds: float,
) -> StepReport:
    drafting = [
        (work, update)
        for work, update in zip(batch, updates, strict=True)
        if work.drafts is not None
    ]
    return StepReport(
        drafting_sequences=len(drafting),
        drafted=sum(work.drafts or 0 for work, _ in drafting),
        accepted=sum(max(0, len(update.tokens) - 1) for _, update in drafting),
        prefill_tokens=sum(len(work.span.tokens) - len(work.read) for work in batch),
        positions=sum(len(work.span.tokens) for work in batch),
        keys=sum(work.span.num_cached for work in batch),
        draft_seconds=draft_seconds,
        pass_seconds=pass_seconds,
        sequences=[
            SequenceStep(
                w.sequence.request.id,
                w.rung,
                w.sequence.progress - before,
                len(w.span.tokens),
                len(w.read),
            )
            for w, before in zip(batch, progress_before, strict=True)
        ],
    )
