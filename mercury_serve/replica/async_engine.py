"""An engine thread as seen from asyncio: a fleet of one, which Ray replicas and `--lite` both wrap."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import replace

from mercury_engines import RequestError
from mercury_engines.runtime.loop import StepLoop
from mercury_serve.control.forecast import Profile
from mercury_serve.protocol.errors import ApiError, overloaded
from mercury_serve.protocol.replica import ReplicaRequest, ReplicaStats, RequestOutput
from mercury_serve.replica.engine_thread import EngineThread
from mercury_serve.replica.request_state import RequestState
from mercury_serve.replica.structured_output import CompiledGrammar, TokenTable
from mercury_serve.text.tokenizer import Tokenizer

_HEALTH_POLL_SECONDS = 1.0
_STOP_SECONDS = 10.0


class AsyncEngine:
    def __init__(
        self,
        loop: StepLoop,
        tokenizer: Tokenizer,
        profile: Profile,
        *,
        name: str,
        max_requests: int,
        stall_seconds: float,
    ) -> None:
        self._table = TokenTable(tokenizer, loop.limits)
        self._compiling = ThreadPoolExecutor(2, "preparing")
        self._thread = EngineThread(loop, self._table, profile, name)
        self.controller = self._thread.controller
        self._loop = loop
        self._max_requests = max_requests
        self._stall_seconds = stall_seconds
        self._num_requests: Counter[bool] = Counter()  # By whether they are background work.
        self._max_background = profile.max_sequences

    @property
    def is_healthy(self) -> bool:
        """Judged by step progress: a hung model leaves the process answering but useless."""
        started = self._thread.step_started
        return (
            self._thread.is_alive
            and self._loop.is_alive
            and (started is None or time.monotonic() - started < self._stall_seconds)
        )

    async def generate(
        self, job: ReplicaRequest, slice_seconds: float = 0.0
    ) -> AsyncGenerator[RequestOutput, None]:
        """After the first text, deltas come `slice_seconds` apart. Any that pile up are joined."""
        async with aclosing(self.with_heartbeats(job, slice_seconds, math.inf)) as deltas:
            async for delta in deltas:
                if delta:
                    yield delta

    async def with_heartbeats(
        self, job: ReplicaRequest, slice_seconds: float, heartbeat_seconds: float
    ) -> AsyncGenerator[RequestOutput | None, None]:
        """`generate`, with None after each `heartbeat_seconds` of silence."""
        self.require_healthy()
        is_background = job.background is not None
        if is_background and self._num_requests[True] >= self._max_background:
            raise overloaded()
        # One that a lost replica had taken is owed an answer.
        if not (is_background or job.losses) and self._num_requests[False] >= self._max_requests:
            self._thread.count_refused(job)
            raise overloaded()
        events = asyncio.get_running_loop()
        arrivals: asyncio.Queue[RequestOutput | ApiError] = asyncio.Queue()

        def deliver(item: RequestOutput | ApiError) -> None:
            with suppress(RuntimeError):  # The reader's event loop has closed.
                events.call_soon_threadsafe(arrivals.put_nowait, item)

        self._num_requests[is_background] += 1
        try:
            state = RequestState(job, deliver, slice_seconds)
            if (
                job.grammar
                or job.sampling.adapter
                or job.healing_prefix
                or job.sampling.logprobs is not None
            ):
                preparing = events.run_in_executor(self._compiling, self._prepare, state)
                pause = min(heartbeat_seconds, 3600)
                try:
                    await asyncio.wait([preparing], timeout=pause)
                    while not preparing.done():
                        yield None
                        await asyncio.wait([preparing], timeout=pause)
                finally:
                    preparing.cancel()
                preparing.result()
            self._thread.submit(state)
            while True:
                delta = await self._next(arrivals, heartbeat_seconds)
                while delta and not arrivals.empty():
                    delta = delta.followed_by(_delta_of(arrivals.get_nowait()))
                yield delta
                if delta and delta.finish_reason:
                    return
        finally:
            self._num_requests[is_background] -= 1
            self._thread.cancel(job.id)

    async def is_ready(self) -> bool:
        return self.is_healthy

    async def stats(self) -> list[ReplicaStats]:
        return [replace(self._thread.stats, demand=self.controller.load().demand)]

    async def num_wanted(self) -> int:
        return 1

    def close(self) -> None:
        self._thread.stop(_STOP_SECONDS)
        self._compiling.shutdown(wait=False)
        self._loop.backend.close()

    def _prepare(self, state: RequestState) -> None:
        """The slow parts, which the engine's thread must not wait for."""
        job = state.request
        try:
            self._table.spell(0)
            state.grammar = job.grammar and CompiledGrammar(job.grammar, self._table)
            state.adapter = (
                self._loop.adapter(job.sampling.adapter) if job.sampling.adapter else None
            )
        except RequestError as error:
            raise ApiError.of(error) from None

    async def _next(
        self, arrivals: asyncio.Queue[RequestOutput | ApiError], seconds: float
    ) -> RequestOutput | None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            try:
                async with asyncio.timeout(_HEALTH_POLL_SECONDS):
                    return _delta_of(await arrivals.get())
            except TimeoutError:
                self.require_healthy()
        return None

    def require_healthy(self) -> None:
        if not self.is_healthy:
            raise ApiError(503, "the model has stopped making progress", "engine_stalled")


def _delta_of(item: RequestOutput | ApiError) -> RequestOutput:
    if isinstance(item, ApiError):
        raise item
    return item
