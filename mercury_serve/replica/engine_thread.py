"""The thread that runs a replica's step loop, with the controller and each request's constraints plugged in."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from mercury_engines import RequestError
from mercury_engines.hooks import HIGH, Constraint
from mercury_engines.runtime.base import Loop
from mercury_engines.sampling import CUSTOM, INSTANT
from mercury_engines.state.request import EngineRequest, StepOutput
from mercury_engines.state.sequence import SequenceState
from mercury_serve.control.cascade import controller_for
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.protocol.errors import (
    ApiError,
    deadline_unreachable,
    engine_stalled,
    internal_error,
    shutting_down,
)
from mercury_serve.protocol.replica import ReplicaOutput, ReplicaRequest, ReplicaStats
from mercury_serve.replica.request_state import RequestState
from mercury_serve.replica.structured_output import (
    AllowedTokens,
    Bans,
    GrammarConstraint,
    HealingAndBans,
    ThinkingBudget,
    TokenTable,
)

logger = logging.getLogger(__name__)


class EngineThread:
    """Owns the step loop. Other threads only put calls in its inbox, which it runs between steps."""

    def __init__(self, loop: Loop, table: TokenTable, profile: ReplicaProfile, name: str) -> None:
        self._loop = loop
        self.controller = controller_for(profile, time.monotonic)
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

    def count_refused(self, request: ReplicaRequest) -> None:
        """Tells the controller of a request that a full queue refused, since it still counts as demand."""
        self._inbox.put(lambda: self.controller.refuse(self._deadline_state(request)))

    def cancel(self, request_id: str) -> None:
        self._inbox.put(partial(self._finish, request_id))

    def stop(self, timeout: float) -> None:
        self._inbox.put(self._stop)
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopped:
            # The inbox is emptied before each step, so a cancelled request costs no further forward pass.
            if not self._loop.busy or not self._inbox.empty():
                self._inbox.get()()
            else:
                self._step()
            self._loop.audit()
            self.stats = self._snapshot()

    def _step(self) -> None:
        self.step_started = started = time.monotonic()
        try:
            self._expire_and_promote()
            num_streams = sum(state.request.stream for state in self._active.values())
            for step_output in self._loop.step(self.controller):
                self._handle_output(step_output, started, num_streams)
        except Exception:
            loop = self._loop
            running = [sequence.request.id for each in loop.schedulers for sequence in each.running]
            lost = [request_id for request_id in self._active if not loop.find(request_id)]
            failed = running + lost or list(self._active)
            ids = [state.request.request_id for key, state in self._active.items() if key in failed]
            facts = {"request_ids": ids}
            logger.exception("A step failed; the requests in it are ended", extra={"facts": facts})
            # After a 503 a request moves to another replica, as all must once this one is lost for good.
            error = internal_error() if loop.is_alive else engine_stalled()
            for request_id in failed if loop.is_alive else list(self._active):
                self._finish(request_id, error)
        self.step_started = None
        self._steps += 1

    def _start(self, state: RequestState) -> None:
        request = state.request
        try:
            deadline = self._deadline_state(request)
            preceding = request.prompt if request.continues_prompt else ()
            engine_request = EngineRequest(
                request.id,
                request.prompt,
                request.sampling,
                request.priority,
                make_constraint=partial(self._constraint_for, state, {}),
                resume=request.resume,
                due=deadline.arrived if request.realtime else deadline.rank[1],
                background=request.background is not None,
                adapter=state.adapter,
                cache_salt=request.cache_salt,
                tenant=request.tenant,
                is_strict=self._table.strict.after(preceding),
                probe=request.probe,
            )
            sequence = self._loop.add(engine_request)
            self._copy_engine_state(deadline, sequence)
            if (retry_seconds := self._admit(request, deadline)) is None:
                has_time = partial(self.controller.has_time, request.id)
                state.start(sequence, self._loop.limits, self._table, has_time)
                self._active[request.id] = state
                return
            refusal = deadline_unreachable(retry_seconds)
        except RequestError as error:
            state.deliver(ApiError.of(error))
            return
        except Exception:  # One request must not be able to end the thread.
            about = {"request_id": request.request_id}
            logger.exception("Request %s could not start", request.id, extra=about)
            refusal = internal_error()
        self._finish(request.id)
        state.deliver(refusal)

    def _admit(self, request: ReplicaRequest, deadline: DeadlineState) -> float | None:
        """Returns None if the controller admits the request, or else the seconds to wait before a retry."""
        if request.background is None:
            return self.controller.admit(deadline)
        due = time.monotonic() + request.background.due - time.time()
        self.controller.admit_background(deadline, request.background.rows, due)
        return None

    def _constraint_for(self, state: RequestState, bans: Bans) -> Constraint | None:
        request = state.request
        inner: Constraint | None = None
        if state.grammar:
            inner = GrammarConstraint(state.grammar)
        elif request.allowed_token_ids:
            inner = AllowedTokens(request.allowed_token_ids, self._table.size)
        elif request.healing_prefix or bans:
            inner = HealingAndBans(self._table, request.healing_prefix, bans)
        return ThinkingBudget(request.thinking, self._table, inner) if request.thinking else inner

    def _copy_engine_state(self, deadline: DeadlineState, sequence: SequenceState) -> None:
        """Completes the controller's view of a request with what only the engine knows."""
        loop, scheduler = self._loop, self._loop.scheduler_of(deadline.id)
        deadline.cached_tokens = scheduler.num_prefix_cached(sequence)
        deadline.quality = sequence.rung if scheduler is loop.scheduler else INSTANT
        may_be_instant = INSTANT in (deadline.quality, deadline.min_quality)
        if may_be_instant and loop.draft and loop.can_hand_over(sequence):
            deadline.draft_cached_tokens = loop.draft.scheduler.num_prefix_cached(sequence)
        deadline.generated = deadline.expected = sequence.num_generated
        if sequence.rung == CUSTOM:  # The request sets its own pace, so it is never lowered.
            deadline.min_quality = CUSTOM

    def _deadline_state(self, request: ReplicaRequest) -> DeadlineState:
        arrived = time.monotonic() - max(0.0, time.time() - request.arrived)
        room = self._loop.limits.max_model_len - len(request.prompt)
        objectives = request.objectives
        return DeadlineState(
            id=request.id,
            tenant=request.tenant,
            group=request.group,
            arrived=arrived,
            deadline=arrived + objectives.deadline,
            first_token_by=math.inf if request.resume else arrived + objectives.ttft,
            tpot=objectives.tpot,
            quality=request.sampling.quality or HIGH,
            min_quality=request.min_quality or self.controller.forecast.profile.ladder.floor,
            is_accepted=request.resume is not None,
            priority=request.priority,
            prompt_tokens=len(request.prompt),
            max_tokens=request.sampling.max_new_tokens or room,
            has_known_length=request.sampling.ignore_eos and not request.stop,
        )

    def _expire_and_promote(self) -> None:
        for request_id in self.controller.expired():
            self._finish(request_id, deadline_unreachable(self.controller.backlog_seconds()))
        starving = self.controller.starving()
        if starving and (sequence := self._loop.find(starving)):
            self._loop.scheduler_of(starving).promote(sequence)

    def _handle_output(self, step_output: StepOutput, started: float, num_streams: int) -> None:
        request_id, error = step_output.request_id, step_output.error
        if isinstance(error, RequestError):  # It is not logged, because it may quote the request.
            self._finish(request_id, ApiError.of(error))
            return
        state = self._active[request_id]
        if error:
            about = {"request_id": state.request.request_id}
            logger.error("Request %s failed: %s", request_id, error, extra=about)
            self._finish(request_id, internal_error())
            return
        state.add_output(step_output, started, self._name)
        if state.review and state.review.must_restart:
            self._regenerate_code(state, step_output)
        output = state.output_if_due(step_output, time.monotonic(), num_streams)
        if output and output.finish_reason:
            self._finish(request_id, output)
        elif output:
            state.deliver(output)

    def _regenerate_code(self, state: RequestState, step_output: StepOutput) -> None:
        """Restarts from the tokens that the code review kept. The prefix cache holds most of them."""
        review, first = state.review, state.sequence
        assert review is not None
        self._loop.abort(step_output.request_id)
        steps = step_output.steps_by_quality
        record = replace(first.record(), tokens=tuple(review.tokens), steps_by_quality=steps)
        with_bans = partial(self._constraint_for, state, review.bans)
        self._loop.add(replace(first.request, resume=record, make_constraint=with_bans))
        self.controller.rewind(step_output.request_id, len(review.tokens))

    def _finish(self, request_id: str, last: ReplicaOutput | ApiError | None = None) -> None:
        """Removes the request from the engine and the controller, and delivers `last` if there is one."""
        self._loop.abort(request_id)
        answer = last if isinstance(last, ReplicaOutput) and not last.readings else None
        has_stopped = answer is not None and answer.finish_reason == "stop"
        self.controller.finish(request_id, ended=has_stopped)
        if (state := self._active.pop(request_id, None)) and last:
            state.deliver(last)

    def _stop(self) -> None:
        for request_id in list(self._active):
            self._finish(request_id, shutting_down())
        self._stopped = True

    def _snapshot(self) -> ReplicaStats:
        scheduler, profile = self._loop.scheduler, self.controller.forecast.profile

        def adapters(sequences: Iterable[SequenceState]) -> frozenset[str]:
            return frozenset(filter(None, (each.request.sampling.adapter for each in sequences)))

        return ReplicaStats(
            replica=self._name,
            running=sum(len(each.running) for each in self._loop.schedulers),
            waiting=sum(len(each.waiting) for each in self._loop.schedulers),
            kv_pages_used=scheduler.allocator.num_held,
            kv_pages=scheduler.allocator.capacity,
            steps=self._steps,
            preemptions=scheduler.num_preemptions,
            graph_failures=self._loop.backend.graph_failures,
            page_size=self._loop.backend.kv_cache.page_size,
            running_adapters=adapters(scheduler.running),
            waiting_adapters=adapters(scheduler.waiting),
            rungs=profile.rungs,
            calibrated=profile.ladder.calibrated,
        )
