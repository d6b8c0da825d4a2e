"""The thread that owns a step loop. Others reach it only through its inbox."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mercury_engines import RequestError
from mercury_engines.hooks import HIGH, Constraint
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.sampling import CUSTOM
from mercury_engines.state.request import EngineRequest, StepOutput
from mercury_engines.state.sequence import SequenceState
from mercury_serve.control.controller import Controller
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.forecast import Profile
from mercury_serve.protocol.errors import ApiError, internal_error, shutting_down, too_late
from mercury_serve.protocol.replica import ReplicaRequest, ReplicaStats, RequestOutput
from mercury_serve.replica.request_state import RequestState
from mercury_serve.replica.structured_output import (
    Bans,
    CodeConstraint,
    GrammarConstraint,
    ThinkingBudget,
    TokenTable,
)

logger = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, loop: StepLoop, table: TokenTable, profile: Profile, name: str) -> None:
        self._loop = loop
        self.controller = loop.policy = Controller(profile, time.monotonic)
        loop.scheduler.spare_positions = self.controller.spare_positions
        loop.scheduler.prefill_limit = self.controller.prefill_limit
        self._table = table
        self._name = name
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._active: dict[str, RequestState] = {}
        self._steps = 0
        self._stopped = False
        self.step_started: float | None = None
        """When the step in progress began, on the monotonic clock."""
        self.stats = self._snapshot()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, state: RequestState) -> None:
        self._inbox.put(partial(self._start, state))

    def count_refused(self, job: ReplicaRequest) -> None:
        """It is demand all the same."""
        self._inbox.put(lambda: self.controller.count(self._ticket(job)))

    def cancel(self, job_id: str) -> None:
        self._inbox.put(partial(self._drop, job_id))

    def stop(self, timeout: float) -> None:
        self._inbox.put(self._stop)
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopped:
            # Cancellations come before the step, so an abandoned request costs no further pass.
            if not self._loop.busy or not self._inbox.empty():
                self._inbox.get()()
            else:
                self._step()
            self.stats = self._snapshot()

    def _step(self) -> None:
        self.step_started = started = time.monotonic()
        try:
            self._tend_queue()
            num_streams = sum(state.request.stream for state in self._active.values())
            for update in self._loop.step():
                self._advance(update, started, num_streams)
        except Exception:
            running = [sequence.request.id for sequence in self._loop.scheduler.running]
            lost = [job_id for job_id in self._active if not self._loop.scheduler.find(job_id)]
            failed = running + lost or list(self._active)
            ids = [w.request.request_id for job_id, w in self._active.items() if job_id in failed]
            logger.exception(
                "A step failed; the requests in it are ended", extra={"facts": {"request_ids": ids}}
            )
            for job_id in failed:
                self._drop(job_id, internal_error())
        self.step_started = None
        self._steps += 1

    def _start(self, state: RequestState) -> None:
        job = state.request
        try:
            deadline = self._ticket(job)
            due = deadline.arrived if job.realtime else deadline.rank[1]
            sequence = self._loop.add(
                EngineRequest(
                    job.id,
                    job.prompt,
                    job.sampling,
                    job.priority,
                    partial(self._constraint_for, state, {}),
                    job.resume,
                    due,
                    job.background is not None,
                    state.adapter,
                    job.cache_salt,
                    self._table.strict.after(job.prompt if job.continues_prompt else ()),
                )
            )
            self._fill_in(deadline, sequence)
            if (retry_seconds := self._admit(job, deadline)) is None:
                has_time = partial(self.controller.has_time, job.id)
                state.start(sequence, self._loop.limits, self._table, has_time)
                self._active[job.id] = state
                return
            refusal = too_late(retry_seconds)
        except RequestError as error:
            state.deliver(ApiError.of(error))
            return
        except Exception:  # One request must not be able to end the thread.
            logger.exception(
                "Request %s could not start", job.id, extra={"request_id": job.request_id}
            )
            refusal = internal_error()
        self._drop(job.id)
        state.deliver(refusal)

    def _admit(self, job: ReplicaRequest, deadline: DeadlineState) -> float | None:
        if job.background is None:
            return self.controller.admit(deadline)
        due = time.monotonic() + job.background.due - time.time()
        self.controller.admit_background(deadline, job.background.rows, due)
        return None

    def _constraint_for(self, state: RequestState, bans: Bans) -> Constraint | None:
        job = state.request
        inner: Constraint | None = None
        if state.grammar:
            inner = GrammarConstraint(state.grammar)
        elif job.healing_prefix or bans:
            inner = CodeConstraint(self._table, job.healing_prefix, bans)
        return ThinkingBudget(job.thinking, self._table, inner) if job.thinking else inner

    def _fill_in(self, deadline: DeadlineState, sequence: SequenceState) -> None:
        """What only the engine knows."""
        deadline.cached_tokens = self._loop.scheduler.num_reusable(sequence)
        deadline.quality = sequence.rung
        deadline.generated = deadline.expected = sequence.num_generated
        if sequence.rung == CUSTOM:  # It has set its own pace.
            deadline.min_quality = CUSTOM

    def _ticket(self, job: ReplicaRequest) -> DeadlineState:
        arrived = time.monotonic() - max(0.0, time.time() - job.arrived)
        return DeadlineState(
            id=job.id,
            arrived=arrived,
            deadline=arrived + (job.deadline_seconds or math.inf),
            quality=job.sampling.quality or HIGH,
            min_quality=job.min_quality or self.controller.forecast.profile.ladder.floor,
            has_begun=job.resume is not None,
            priority=job.priority,
            prompt_tokens=len(job.prompt),
            max_tokens=job.sampling.max_new_tokens
            or self._loop.limits.max_model_len - len(job.prompt),
            fills_limit=job.sampling.ignore_eos and not job.stop,
        )

    def _tend_queue(self) -> None:
        for job_id in self.controller.expired():
            self._drop(job_id, too_late(self.controller.backlog_seconds()))
        if (starving := self.controller.starving()) and (
            sequence := self._loop.scheduler.find(starving)
        ):
            self._loop.scheduler.promote(sequence)

    def _advance(self, update: StepOutput, step_started: float, num_streams: int) -> None:
        if isinstance(update.error, RequestError):  # Not logged: it may quote the request.
            self._drop(update.request_id, ApiError.of(update.error))
            return
        state = self._active[update.request_id]
        if update.error:
            about = {"request_id": state.request.request_id}
            logger.error("Request %s failed: %s", update.request_id, update.error, extra=about)
            self._drop(update.request_id, internal_error())
            return
        state.take(update, step_started, self._name)
        if state.review and state.review.must_restart:
            self._reopen(state, update)
        delta = state.due(update, time.monotonic(), num_streams)
        if delta and delta.finish_reason:
            self._drop(update.request_id, delta)
        elif delta:
            state.deliver(delta)

    def _reopen(self, state: RequestState, update: StepOutput) -> None:
        """Go on from the tokens that the code's review kept. The prefix cache holds most of them."""
        review, first = state.review, state.sequence
        assert review is not None
        self._loop.abort(update.request_id)
        record = replace(
            first.record(), tokens=tuple(review.tokens), steps_by_quality=update.steps_by_quality
        )
        bans = partial(self._constraint_for, state, review.bans)
        self._loop.add(replace(first.request, resume=record, make_constraint=bans))
        self.controller.rewind(update.request_id, len(review.tokens))

    def _drop(self, job_id: str, last: RequestOutput | ApiError | None = None) -> None:
        self._loop.abort(job_id)
        self.controller.finish(
            job_id, ended=isinstance(last, RequestOutput) and last.finish_reason == "stop"
        )
        if (state := self._active.pop(job_id, None)) and last:
            state.deliver(last)

    def _stop(self) -> None:
        for job_id in list(self._active):
            self._drop(job_id, shutting_down())
        self._stopped = True

    def _snapshot(self) -> ReplicaStats:
        scheduler, ladder = self._loop.scheduler, self.controller.forecast.profile.ladder
        return ReplicaStats(
            replica=self._name,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_pages_used=scheduler.allocator.capacity - scheduler.allocator.num_available,
            kv_pages=scheduler.allocator.capacity,
            steps=self._steps,
            preemptions=scheduler.num_preemptions,
            rungs=tuple(ladder.paces),
            calibrated=ladder.calibrated,
        )
