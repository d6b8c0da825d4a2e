"""The step loop, which does continuous batching for any back end and any decoding method."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend
from mercury_engines.backends.memory import CPU_LOGIT_ROWS
from mercury_engines.devices import Gpu
from mercury_engines.errors import MercuryError, RequestError
from mercury_engines.hooks import FULL_WIDTH, HIGH, Decision, StepPolicy, StepReport
from mercury_engines.methods.method import Method, StepResult
from mercury_engines.methods.probe import with_probes
from mercury_engines.models.weights.adapters import Adapter
from mercury_engines.runner.logits import SampledPass
from mercury_engines.runner.model_runner import ModelRunner
from mercury_engines.runner.out_of_memory import is_out_of_memory
from mercury_engines.runner.work import StepWork, prefill_work
from mercury_engines.runtime.adapter_cache import AdapterCache
from mercury_engines.runtime.base import Loop
from mercury_engines.runtime.report import StepMeter
from mercury_engines.runtime.scheduler import Scheduled, Scheduler, SchedulerConfig
from mercury_engines.sample.outputs import NOT_FINITE, SamplerOutput
from mercury_engines.state.pages import PageAllocator
from mercury_engines.state.request import EngineRequest, Limits, StepOutput
from mercury_engines.state.sequence import SequenceState

logger = logging.getLogger(__name__)

Outcome = StepResult | MercuryError
Step = tuple[list[StepOutput], StepReport | None]


@dataclass(eq=False)
class StepLoop(Loop):
    """Runs one batched forward pass per step.

    The scheduler chooses the sequences, the policy chooses their widths and rungs, and the method lays out
    their spans. After the pass, the method says which tokens are final, and which rows enter the KV cache.
    """

    backend: Backend
    method: Method
    limits: Limits
    allocator: PageAllocator
    config: SchedulerConfig
    fingerprint: str
    """Loops that share it continue each other's requests."""
    adapters: AdapterCache | None = None
    gpus: Sequence[Gpu] = ()
    counted_as: str | None = None
    """The rung that requests are told of, in place of the one that the method ran at."""

    def __post_init__(self) -> None:
        self._method_of = with_probes(self.method, self.limits)
        self.scheduler = Scheduler(self.allocator, self._method_of, self.config)
        logit_rows = min(CPU_LOGIT_ROWS, self.config.chunk_size)
        self._runner = ModelRunner(self.backend, self.limits.vocab_size, logit_rows)
        self._arrivals = count()
        self._failed: list[StepOutput] = []
        self._gpus_respond = True

    @property
    def is_alive(self) -> bool:
        return self._gpus_respond and self.backend.is_alive

    def add(self, request: EngineRequest) -> SequenceState:
        self.require_unused(request.id)
        if request.sampling.adapter is not None and request.adapter is None:
            request = replace(request, adapter=self.adapter(request.sampling.adapter))
        sequence = SequenceState(request, self.limits, self.fingerprint, next(self._arrivals))
        self._method_of(sequence).start(sequence)
        digest = request.adapter.digest if request.adapter else ""
        sequence.grid = replace(sequence.grid, adapter=digest, cache_salt=request.cache_salt)
        self.scheduler.add(sequence)
        return sequence

    def adapter(self, name: str) -> Adapter:
        if self.adapters is None:
            raise RequestError("this model was loaded without adapters", "adapter")
        return self.adapters.get(name)

    @torch.inference_mode()
    def step(self, policy: StepPolicy = FULL_WIDTH) -> list[StepOutput]:
        self._failed = []
        try:
            outputs, report = self._step(policy)
        except Exception:
            self._gpus_respond = all(gpu.responds() for gpu in self.gpus)
            raise
        if report:
            policy.observe(report)
        # Nothing may be sent that was computed from a build whose files have changed.
        self.backend.require_intact()
        return self._failed + outputs

    def _step(self, policy: StepPolicy) -> Step:
        scheduled = self.scheduler.schedule(policy)
        started = time.perf_counter()
        try:
            batch = self._draft(scheduled, policy)
            if not batch:
                return [], None
            meter = StepMeter(batch, started)
            forward = self._runner.forward(batch)
        except Exception as error:
            self._recover(error, scheduled)
            return [], None
        outcomes = self._sample(forward)
        outputs = self._commit(forward, outcomes)
        return list(outputs.values()), meter.report(outputs)

    def _draft(
        self, scheduled: Scheduled, policy: StepPolicy, others: Sequence[SequenceState] = ()
    ) -> list[StepWork]:
        """Lays out the batch. The policy also plans for `others`, which take their step in another pass."""
        if not (scheduled.ready or scheduled.chunks):
            return []
        planned = (*scheduled.ready, *others)
        views = {s: view for s in planned if (view := self._method_of(s).view(s))}
        decided = dict(zip(views, policy.decide(list(views.values())), strict=True))
        stepping: dict[Method, dict[SequenceState, Decision]] = {self.method: {}}
        for sequence in scheduled.ready:
            decision = decided.get(sequence) or Decision(0)
            if decision.paused:
                continue
            wanted = decision.width and min(decision.width, views[sequence].max_width)
            width = self.scheduler.affordable_width(sequence, wanted)
            if width != decision.width:
                decision = replace(decision, width=width)
            stepping.setdefault(self._method_of(sequence), {})[sequence] = decision
        batch = []
        for method, decisions in stepping.items():
            batch += method.open_blocks(list(decisions), list(decisions.values()))
        batch += (prefill_work(*chunk) for chunk in scheduled.chunks)
        return self._without_oversize(batch)

    def _sample(
        self, forward: SampledPass, gone: Collection[SequenceState] = ()
    ) -> dict[SequenceState, Outcome]:
        """Waits for a pass, and has the method advance each sequence that is not `gone`."""
        results = zip(forward.batch, forward.results(), strict=True)
        return {w.sequence: self._update(w, own) for w, own in results if w.sequence not in gone}

    def _commit(
        self, forward: SampledPass, outcomes: Mapping[SequenceState, Outcome]
    ) -> dict[SequenceState, StepOutput]:
        """Puts the final rows in the KV cache, and the final tokens in the sequences and their outputs."""
        batch = forward.batch
        found = (outcomes.get(work.sequence) for work in batch)
        kept = (each.kept_rows if isinstance(each, StepResult) else () for each in found)
        self._runner.commit((work.span for work in batch), forward.kv, kept)
        done = (work for work in batch if work.sequence in outcomes)
        return {work.sequence: self._emit(work, outcomes[work.sequence]) for work in done}

    def _update(self, work: StepWork, sampled: tuple[Tensor, SamplerOutput] | None) -> Outcome:
        if sampled is None:
            return MercuryError(NOT_FINITE)
        if work.is_prefill:
            return StepResult([], len(work.span.tokens))
        try:
            result = self._method_of(work.sequence).update(work, *sampled)
        except MercuryError as error:
            return error
        if work.rung:
            work.sequence.steps_by_quality[self.counted_as or work.rung] += work.passes
        return result

    def _emit(self, work: StepWork, outcome: Outcome) -> StepOutput:
        sequence = work.sequence
        if isinstance(outcome, MercuryError):
            return self._fail(sequence, outcome)
        tokens = sequence.append(outcome.tokens)
        start = sequence.num_cached
        sequence.num_cached += outcome.num_committed
        self.allocator.publish(
            sequence.pages, sequence.tokens, start, sequence.num_cached, sequence.grid
        )
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        rung = self.counted_as or work.rung or HIGH
        return sequence.output(tokens, outcome.unsettled, outcome.masks, rung=rung)

    def _fail(self, sequence: SequenceState, error: MercuryError) -> StepOutput:
        self.scheduler.remove(sequence)
        return sequence.output([], error=error)

    def _without_oversize(self, batch: list[StepWork]) -> list[StepWork]:
        limit = self.config.max_span
        if limit is None:
            return batch
        error = RequestError(
            f"this back end takes at most {limit} positions of one sequence in a pass; "
            "shorten the request or its blocks, or use back end torch",
            code="context_length_exceeded",
        )
        self._failed += (self._fail(w.sequence, error) for w in batch if len(w.span.tokens) > limit)
        return [work for work in batch if len(work.span.tokens) <= limit]

    def _recover(self, error: Exception, scheduled: Scheduled) -> None:
        """Recovers from running out of memory. Nothing was committed, so a smaller step can redo the work."""
        if not is_out_of_memory(error) or not self.backend.is_alive:
            raise error
        if self.scheduler.shrink():
            logger.warning("A step ran out of memory, and is tried again smaller")
            return
        failure = MercuryError("there is not enough memory for this request, even alone in a step")
        sequences = [*scheduled.ready, *(sequence for sequence, _ in scheduled.chunks)]
        self._failed += [self._fail(s, failure) for s in sequences if s in self.scheduler.running]
