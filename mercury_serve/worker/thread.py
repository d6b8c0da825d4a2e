"""The thread that owns a step loop. Others reach it only through its inbox."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mercury_engines import RequestError
from mercury_engines.hooks import HIGH
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.runtime.request import Request, Update
from mercury_engines.sampling import CUSTOM
from mercury_serve.control.controller import Controller
from mercury_serve.control.forecast import Profile
from mercury_serve.control.tickets import Ticket
from mercury_serve.protocol.errors import ApiError, internal_error, shutting_down, too_late
from mercury_serve.protocol.generation import Delta, Ending, Job, WorkerStats
from mercury_serve.text.answer import Answer, Decode, Detokenizer, EndRules

logger = logging.getLogger(__name__)

Deliver = Callable[[Delta | ApiError], None]


@dataclass
class _Active:
    answer: Answer
    deliver: Deliver
    arrived: float
    slice_seconds: float
    next_delivery: float
    unsent: str
    queue_ms: float | None = None


class EngineThread:
    def __init__(self, loop: StepLoop, decode: Decode, profile: Profile, name: str) -> None:
        self._loop = loop
        self.controller = loop.policy = Controller(profile, time.monotonic)
        self._decode = decode
        self._name = name
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._active: dict[str, _Active] = {}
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

    def submit(self, job: Job, deliver: Deliver, slice_seconds: float) -> None:
        """`deliver` is called on the engine's thread, at most once a slice until the answer ends."""
        self._inbox.put(partial(self._start, job, deliver, slice_seconds, time.monotonic()))

    def count_refused(self, job: Job) -> None:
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
            for update in self._loop.step():
                self._advance(update, started)
        except Exception:
            logger.exception("A step failed; the requests in it are ended")
            running = [sequence.request.id for sequence in self._loop.scheduler.running]
            lost = [job_id for job_id in self._active if not self._loop.scheduler.find(job_id)]
            for job_id in running + lost or list(self._active):
                self._drop(job_id, internal_error())
        self.step_started = None
        self._steps += 1

    def _start(self, job: Job, deliver: Deliver, slice_seconds: float, arrived: float) -> None:
        limits = self._loop.limits
        try:
            limits.check(job.prompt, job.sampling.max_new_tokens)
            ticket = self._ticket(job)
            due = ticket.rank[1]
            sequence = self._loop.add(
                Request(job.id, job.prompt, job.sampling, job.priority, resume=job.resume, due=due)
            )
            ticket.cached_tokens = self._loop.scheduler.num_reusable(sequence)
            ticket.quality, ticket.generated = sequence.rung, sequence.num_generated
            ticket.expected = ticket.generated
            if sequence.rung == CUSTOM:  # It has set its own pace.
                ticket.min_quality = CUSTOM
            retry_seconds = self.controller.admit(ticket)
        except RequestError as error:
            deliver(ApiError.of(error))
            return
        except Exception:  # One request must not be able to end the thread.
            logger.exception("Request %s could not start", job.id)
            self._drop(job.id)
            deliver(internal_error())
            return
        if retry_seconds is not None:
            self._drop(job.id)
            deliver(too_late(retry_seconds))
            return
        rules = EndRules(
            ticket.max_tokens, () if job.sampling.ignore_eos else limits.stop_token_ids, job.stop
        )
        answer = Answer(
            Detokenizer(self._decode, job.prompt if job.continues_prompt else ()), rules
        )
        unsent = answer.push(job.resume.tokens)[job.resume.characters_sent :] if job.resume else ""
        first_delivery = arrived if job.stream else math.inf
        self._active[job.id] = _Active(
            answer, deliver, arrived, slice_seconds, first_delivery, unsent
        )

    def _ticket(self, job: Job) -> Ticket:
        arrived = time.monotonic() - max(0.0, time.time() - job.arrived)
        return Ticket(
            id=job.id,
            arrived=arrived,
            deadline=arrived + (job.deadline_seconds or math.inf),
            quality=job.sampling.quality or HIGH,
            min_quality=job.min_quality,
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

    def _advance(self, update: Update, step_started: float) -> None:
        if update.error:
            logger.error("Request %s failed: %s", update.request_id, update.error)
            failure = (
                ApiError.of(update.error)
                if isinstance(update.error, RequestError)
                else internal_error()
            )
            self._drop(update.request_id, failure)
            return
        active = self._active[update.request_id]
        answer = active.answer
        if active.queue_ms is None:
            active.queue_ms = 1000 * (step_started - active.arrived)
        active.unsent += answer.push(update.tokens)
        if answer.finish_reason:
            ending = Ending(
                reason=answer.finish_reason,
                completion_tokens=answer.num_tokens,
                cached_tokens=update.cached_prompt_tokens,
                steps_by_quality=update.steps_by_quality,
                queue_ms=active.queue_ms,
                replica=self._name,
            )
            self._drop(update.request_id, Delta(active.unsent, answer.num_tokens, ending))
        elif active.unsent and (now := time.monotonic()) >= active.next_delivery:
            active.deliver(Delta(active.unsent, answer.num_tokens, None, tuple(update.unsettled)))
            active.unsent, active.next_delivery = "", now + active.slice_seconds

    def _drop(self, job_id: str, last: Delta | ApiError | None = None) -> None:
        self._loop.abort(job_id)
        ending = last.ending if isinstance(last, Delta) else None
        self.controller.finish(job_id, ended=ending is not None and ending.reason == "stop")
        if (active := self._active.pop(job_id, None)) and last:
            active.deliver(last)

    def _stop(self) -> None:
        for job_id in list(self._active):
            self._drop(job_id, shutting_down())
        self._stopped = True

    def _snapshot(self) -> WorkerStats:
        scheduler, ladder = self._loop.scheduler, self.controller.forecast.profile.ladder
        return WorkerStats(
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
