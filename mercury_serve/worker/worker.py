"""An engine thread as seen from asyncio: a fleet of one, which Ray replicas and `--lite` both wrap."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mercury_engines.runtime.loop import StepLoop
from mercury_serve.control.forecast import Profile
from mercury_serve.protocol.errors import ApiError, overloaded
from mercury_serve.protocol.generation import Delta, Job, WorkerStats
from mercury_serve.text.answer import Decode
from mercury_serve.worker.thread import EngineThread

_HEALTH_POLL_SECONDS = 1.0
_STOP_SECONDS = 10.0


class Worker:
    def __init__(
        self,
        loop: StepLoop,
        decode: Decode,
        profile: Profile,
        *,
        name: str,
        max_requests: int,
        stall_seconds: float,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._thread = EngineThread(loop, decode, profile, name)
        self.controller = self._thread.controller
        self._backend = loop.backend
        self._defaults = defaults or {}
        self._max_requests = max_requests
        self._stall_seconds = stall_seconds
        self._num_requests = 0

    @property
    def is_healthy(self) -> bool:
        """Judged by step progress: a hung model leaves the process answering but useless."""
        started = self._thread.step_started
        return (
            self._thread.is_alive
            and self._backend.is_alive
            and (started is None or time.monotonic() - started < self._stall_seconds)
        )

    async def generate(self, job: Job, slice_seconds: float = 0.0) -> AsyncGenerator[Delta, None]:
        """After the first text, deltas come `slice_seconds` apart. Any that pile up are joined."""
        self._require_healthy()
        if self._num_requests >= self._max_requests:
            self._thread.count_refused(job)
            raise overloaded()
        events = asyncio.get_running_loop()
        arrivals: asyncio.Queue[Delta | ApiError] = asyncio.Queue()

        def deliver(item: Delta | ApiError) -> None:
            with suppress(RuntimeError):  # The reader's event loop has closed.
                events.call_soon_threadsafe(arrivals.put_nowait, item)

        unset = {
            name: value
            for name, value in self._defaults.items()
            if getattr(job.sampling, name) is None
        }
        job = replace(job, sampling=replace(job.sampling, **unset))
        self._num_requests += 1
        self._thread.submit(job, deliver, slice_seconds)
        try:
            while True:
                delta = await self._next(arrivals)
                while not arrivals.empty():
                    delta = delta.followed_by(await self._next(arrivals))
                yield delta
                if delta.ending:
                    return
        finally:
            self._num_requests -= 1
            self._thread.cancel(job.id)

    async def is_ready(self) -> bool:
        return self.is_healthy

    async def stats(self) -> list[WorkerStats]:
        return [replace(self._thread.stats, demand=self.controller.load().demand)]

    def close(self) -> None:
        self._thread.stop(_STOP_SECONDS)
        self._backend.close()

    async def _next(self, arrivals: asyncio.Queue[Delta | ApiError]) -> Delta:
        while True:
            try:
                async with asyncio.timeout(_HEALTH_POLL_SECONDS):
                    item = await arrivals.get()
            except TimeoutError:
                self._require_healthy()
                continue
            if isinstance(item, ApiError):
                raise item
            return item

    def _require_healthy(self) -> None:
        if not self.is_healthy:
            raise ApiError(503, "the model has stopped making progress", "engine_stalled")
