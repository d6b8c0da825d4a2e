"""The step loop, which does continuous batching for any back end and any decoding method."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend
from mercury_engines.backends.memory import CPU_LOGIT_ROWS
from mercury_engines.devices import Gpu
from mercury_engines.drafters.composite import CompositeDrafter
from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.hooks import (
    HIGH,
    FullWidth,
    SequenceStep,
    SequenceView,
    StepPolicy,
    StepReport,
)
from mercury_engines.methods.method import Method, StepResult, StepWork, context_span
from mercury_engines.methods.probe import Prober
from mercury_engines.models.weights.adapters import Adapter
from mercury_engines.runner.logits import SampledPass, first_rows
from mercury_engines.runner.out_of_memory import is_out_of_memory, retry_in_halves
from mercury_engines.runtime.adapter_cache import AdapterCache
from mercury_engines.runtime.overlap import OverlapTuner, joined
from mercury_engines.runtime.scheduler import Scheduler
from mercury_engines.sample.outputs import NOT_FINITE, SamplerOutput
from mercury_engines.state.pages import PageAllocator
from mercury_engines.state.request import EngineRequest, Limits, ResumeRecord, StepOutput
from mercury_engines.state.sequence import SequenceState

logger = logging.getLogger(__name__)

Outcome = StepResult | MercuryError


class _Pass(NamedTuple):
    """A forward pass that has been queued on the device."""

    batch: list[StepWork]
    kv: Tensor
    sampled: SampledPass
    draft_seconds: float
    planned: float


class StepLoop:
    """Runs one batched forward pass per step. A single thread must add, abort and step.

    In a step, the scheduler chooses the sequences, the policy chooses their widths and rungs, and the method
    lays out their spans. After the forward pass, the method says which tokens are final, and only the rows that
    it keeps are committed to the KV cache.
    """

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
        materialises_scores: bool = False,
        gpus: Sequence[Gpu] = (),
        drafter: CompositeDrafter | None = None,
        resume_fingerprint: str | None = None,
    ) -> None:
        """A forward pass has at most `max_positions` besides prefill, and at most `max_span` of one sequence.

        `materialises_scores` means that attention needs memory for every pair of a query and a key.
        """
        self._adapters = adapters
        self._gpus, self._gpus_respond = gpus, True
        self._max_span = max_span
        self.backend = backend
        self.method = method
        self.drafter = drafter
        self.limits = limits
        self.model_fingerprint = model_fingerprint
        self.resume_fingerprint = resume_fingerprint or model_fingerprint
        """Loops that share it continue each other's requests."""
        self.policy: StepPolicy = FullWidth()
        self._prober = prober = Prober(method, limits)
        self.scheduler = Scheduler(
            PageAllocator(backend.kv_cache.num_pages, backend.kv_cache.page_size, resident_pages),
            lambda sequence: (prober if sequence.request.probe else method).needs(sequence),
            max_sequences,
            chunk_size,
            max_positions,
            materialises_scores,
            adapters.capacity if adapters else 0,
        )
        if drafter:
            self.scheduler.on_remove = drafter.release
        self._logit_rows = min(CPU_LOGIT_ROWS, chunk_size)
        self._arrivals = count()
        self.overlap: OverlapTuner | None = None
        """If set, a step may return while the pass of half of the batch is still running."""
        self._in_flight: _Pass | None = None
        self._reports: list[StepReport] = []
        self._last_finish = self._last_report = time.perf_counter()

    @property
    def schedulers(self) -> Sequence[Scheduler]:
        """Every scheduler that may hold one of this loop's requests."""
        return (self.scheduler,)

    @property
    def busy(self) -> bool:
        return any(each.running or each.waiting for each in self.schedulers)

    def scheduler_of(self, request_id: str) -> Scheduler:
        """Returns the scheduler that holds a request, or this loop's own if none does."""
        return next((each for each in self.schedulers if each.find(request_id)), self.scheduler)

    def find(self, request_id: str) -> SequenceState | None:
        return next(filter(None, (each.find(request_id) for each in self.schedulers)), None)

    @property
    def is_alive(self) -> bool:
        """False once no step can ever succeed again. Any thread may read this."""
        return self._gpus_respond and self.backend.is_alive

    def add(self, request: EngineRequest) -> SequenceState:
        if self.find(request.id):
            raise RequestError(f"request id {request.id!r} is in use", "id")
        if request.sampling.adapter is not None and request.adapter is None:
            request = replace(request, adapter=self.adapter(request.sampling.adapter))
        sequence = SequenceState(
            request, self.limits, self.resume_fingerprint, next(self._arrivals)
        )
        self.method.start(sequence)
        if request.probe:
            self._prober.start(sequence)
        digest = request.adapter.digest if request.adapter else ""
        sequence.grid = replace(sequence.grid, adapter=digest, cache_salt=request.cache_salt)
        self.scheduler.add(sequence)
        return sequence

    def adapter(self, name: str) -> Adapter:
        """Returns an adapter, reading it from disk if necessary. Any thread may call this."""
        if self._adapters is None:
            raise RequestError("this model was loaded without adapters", "adapter")
        return self._adapters.get(name)

    def abort(self, request_id: str) -> ResumeRecord | None:
        """Drops a request and frees its pages. Returns its resume record, or None if it had already ended."""
        sequence = self.find(request_id)
        if sequence is None:
            return None
        self.scheduler_of(request_id).remove(sequence)
        return sequence.record()

    @torch.inference_mode()
    def step(self) -> list[StepOutput]:
        """Runs one forward pass, and returns an output for every request that took part."""
        try:
            outputs = self._step()
        except Exception:
            self._gpus_respond = all(gpu.responds() for gpu in self._gpus)
            raise
        self.require_intact()
        return outputs

    def require_intact(self) -> None:
        """Raises if a build's files have changed. Nothing that a step computed may be sent before this."""
        self.backend.require_intact()

    def _step(self) -> list[StepOutput]:
        earlier, self._in_flight = self._in_flight, None
        busy = {work.sequence for work in earlier.batch} if earlier else set()
        size = len(self.scheduler.running) or len(self.scheduler.waiting)
        overlaps = self.overlap is not None and self.overlap.wanted(size)
        if earlier and not overlaps:
            return self._finish(earlier, size, is_half=True)
        ready, chunks = self.scheduler.schedule(busy)
        now = (size + 1) // 2 if overlaps else len(ready)
        others = [w.sequence for w in earlier.batch if w.rung] if earlier else []
        others = [*ready[now:], *filter(set(self.scheduler.running).__contains__, others)]
        launched, outputs = self._launch(ready[:now], chunks, others)
        if overlaps:
            self._in_flight, launched = launched, earlier
        return outputs + (self._finish(launched, size, overlaps) if launched else [])

    def _launch(
        self,
        ready: Sequence[SequenceState],
        chunks: Sequence[tuple[SequenceState, int]],
        others: Sequence[SequenceState],
    ) -> tuple[_Pass | None, list[StepOutput]]:
        """Queues a forward pass and its sampling. Also returns the outputs of requests that failed."""
        if not (ready or chunks):
            return None, []
        started = time.perf_counter()
        refused: list[StepOutput] = []
        try:
            batch = self._open_blocks(_generating(ready), _generating(others))
            batch += (self._prober.work(sequence) for sequence in ready if sequence.request.probe)
            batch += (_prefill(*chunk) for chunk in chunks)
            batch, refused = self._refuse_oversize(batch)
            if not batch:
                return None, refused
            planned = time.perf_counter()
            activations = self.backend.forward([work.span for work in batch])
        except Exception as error:
            sequences = [*ready, *(sequence for sequence, _ in chunks)]
            return None, refused + self._recover(error, sequences)
        sampled = SampledPass(self.backend, self._retrying_head, batch, activations)
        return _Pass(batch, activations.kv, sampled, planned - started, planned), refused

    def _finish(self, launched: _Pass, size: int, is_half: bool) -> list[StepOutput]:
        """Waits for a pass and applies it, except to sequences that have left the batch since its launch."""
        batch, running = launched.batch, set(self.scheduler.running)
        before = [work.sequence.progress for work in batch]
        outcomes = [
            self._update(work, sampled) if work.sequence in running else None
            for work, sampled in zip(batch, launched.sampled.results(self._logit_rows), strict=True)
        ]
        self._commit(batch, outcomes, launched.kv)
        kept = [at for at, outcome in enumerate(outcomes) if outcome is not None]
        outputs = [self._emit(w, o) for w, o in zip(batch, outcomes, strict=True) if o is not None]
        now = time.perf_counter()
        seconds = launched.draft_seconds, now - max(launched.planned, self._last_finish)
        self._last_finish = now
        if kept:
            works, progress = [batch[at] for at in kept], [before[at] for at in kept]
            self._reports.append(_report(works, outputs, progress, *seconds))
        if self._reports and (len(self._reports) > 1 or self._in_flight is None):
            report = joined(self._reports) if len(self._reports) > 1 else self._reports[0]
            if self.overlap:
                self.overlap.observe(size, is_half, report, now - self._last_report)
            self._reports, self._last_report = [], now
            self.policy.observe(report)
        return outputs

    def _head(self, hidden: Tensor) -> Tensor:
        return self.backend.head(hidden)

    def _retrying_head(self, hidden: Tensor) -> Tensor:
        return retry_in_halves(self._head, hidden)

    def _reported(self, rung: str) -> str:
        """Returns the name under which a request is told of a step at `rung`."""
        return rung

    def _recover(self, error: Exception, sequences: Sequence[SequenceState]) -> list[StepOutput]:
        """Recovers from running out of memory. Nothing was committed, so a smaller step can redo the work."""
        if not is_out_of_memory(error) or not self.backend.is_alive:
            raise error
        if self.scheduler.shrink():
            logger.warning("A step ran out of memory, and is tried again smaller")
            return []
        failure = MercuryError("there is not enough memory for this request, even alone in a step")
        for sequence in sequences:
            self.scheduler.remove(sequence)
        return [sequence.output([], error=failure) for sequence in sequences]

    def _open_blocks(
        self, ready: Sequence[SequenceState], others: Sequence[SequenceState]
    ) -> list[StepWork]:
        max_width, priced = self.method.max_width, self.drafter is not None
        # The policy plans for the whole batch, even if only half of it steps now.
        views = [
            SequenceView(s.request.id, s.num_cached, s.num_generated, max_width(s), s.rung, priced)
            for s in (*ready, *others)
        ]
        stepping, decisions = [], []
        for sequence, decision in zip(ready, self.policy.decide(views), strict=False):
            if not decision.paused:
                wanted = min(decision.width, max_width(sequence))
                width = self.scheduler.affordable_width(sequence, wanted)
                stepping.append(sequence)
                decisions.append(
                    decision if width == decision.width else replace(decision, width=width)
                )
        return self.method.open_blocks(stepping, decisions)

    def _refuse_oversize(self, batch: list[StepWork]) -> tuple[list[StepWork], list[StepOutput]]:
        limit = self._max_span
        if limit is None:
            return batch, []
        error = RequestError(
            f"this back end takes at most {limit} positions of one sequence in a pass; "
            "shorten the request or its blocks, or use back end torch",
            code="context_length_exceeded",
        )
        refused = [self._emit(work, error) for work in batch if len(work.span.tokens) > limit]
        return [work for work in batch if len(work.span.tokens) <= limit], refused

    def _update(self, work: StepWork, sampled: tuple[Tensor, SamplerOutput] | None) -> Outcome:
        if sampled is None:
            return MercuryError(NOT_FINITE)
        if work.sequence.request.probe and (work.logit_rows or work.sequence.readings):
            return self._prober.update(work, sampled[1])
        if not work.logit_rows:
            return StepResult([], len(work.span.tokens))
        try:
            advance = self.method.update(work, *sampled)
        except MercuryError as error:
            return error
        if work.rung:
            work.sequence.steps_by_quality[self._reported(work.rung)] += work.passes
        return advance

    def _commit(
        self, batch: Sequence[StepWork], outcomes: Sequence[Outcome | None], kv: Tensor
    ) -> None:
        """Copies the rows of `kv`, `[tokens, kv_width]`, that the methods chose to keep into the KV cache."""
        size = self.backend.kv_cache.page_size
        rows: list[int] = []
        slots: list[int] = []
        for work, first, outcome in zip(batch, first_rows(batch), outcomes, strict=True):
            if isinstance(outcome, StepResult):
                kept, span = outcome.stored or range(outcome.num_committed), work.span
                rows += (first + row for row in kept)
                keys = range(span.num_cached, span.num_cached + len(kept))
                slots += (span.pages[key // size] * size + key % size for key in keys)
        if rows:
            self.backend.kv_cache.commit(kv, slots, rows)

    def _emit(self, work: StepWork, outcome: Outcome) -> StepOutput:
        sequence = work.sequence
        if isinstance(outcome, MercuryError):
            self.scheduler.remove(sequence)
            return sequence.output([], error=outcome)
        tokens = sequence.append(outcome.tokens)
        start = sequence.num_cached
        sequence.num_cached += outcome.num_committed
        self.scheduler.allocator.publish(
            sequence.pages, sequence.tokens, start, sequence.num_cached, sequence.grid
        )
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        return sequence.output(tokens, outcome.unsettled, rung=self._reported(work.rung or HIGH))


def _generating(sequences: Sequence[SequenceState]) -> list[SequenceState]:
    return [sequence for sequence in sequences if not sequence.request.probe]


def _prefill(sequence: SequenceState, size: int) -> StepWork:
    """Returns a prefill chunk of about `size` tokens, extended to all that its last token attends to."""
    end = sequence.grid.visible_until(sequence.num_cached + size - 1)
    return StepWork(sequence, context_span(sequence, end))


def _report(
    batch: Sequence[StepWork],
    outputs: Sequence[StepOutput],
    progress_before: Sequence[float],
    draft_seconds: float,
    pass_seconds: float,
) -> StepReport:
    drafting = [(w, out) for w, out in zip(batch, outputs, strict=True) if w.drafts is not None]
    sequences = []
    for work, before in zip(batch, progress_before, strict=True):
        request_id, tokens = work.sequence.request.id, work.sequence.progress - before
        positions, rows = len(work.span.tokens), len(work.logit_rows)
        sequences.append(SequenceStep(request_id, work.rung, tokens, positions, rows))
    return StepReport(
        drafting_sequences=len(drafting),
        drafted=sum(work.drafts or 0 for work, _ in drafting),
        accepted=sum(max(0, len(output.tokens) - 1) for _, output in drafting),
        prefill_tokens=sum(len(work.span.tokens) - len(work.logit_rows) for work in batch),
        positions=sum(len(work.span.tokens) for work in batch),
        keys=sum(work.span.num_cached for work in batch),
        draft_seconds=draft_seconds,
        pass_seconds=pass_seconds,
        sequences=sequences,
    )
