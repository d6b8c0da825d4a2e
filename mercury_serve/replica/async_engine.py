"""The asyncio interface to a replica's engine thread. Ray replicas and `--lite` both wrap it."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace

from mercury_engines import RequestError
from mercury_engines.runtime.base import Loop
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.lanes import Lane
from mercury_serve.protocol.errors import ApiError, engine_stalled, overloaded
from mercury_serve.protocol.replica import ReplicaOutput, ReplicaRequest, ReplicaStats
from mercury_serve.replica.engine_thread import EngineThread
from mercury_serve.replica.request_state import RequestState
from mercury_serve.replica.structured_output import CompiledGrammar, TokenTable
from mercury_serve.text.tokenizer import Tokenizer

_HEALTH_POLL_SECONDS = 1.0
_STOP_SECONDS = 10.0


class AsyncEngine:
    """A `ReplicaClient` for one engine in this process. It bounds the queue and detects a stalled model."""

    def __init__(
        self,
        loop: Loop,
        tokenizer: Tokenizer,
        profile: ReplicaProfile,
        *,
        name: str,
        max_requests: int,
        stall_seconds: float,
    ) -> None:
        self._table = TokenTable(tokenizer, loop.limits)
        self._preparing = Lane("preparing", threads=4, share=2)
        self._thread = EngineThread(loop, self._table, profile, name)
        self.controller = self._thread.controller
        self._loop = loop
        self._max_requests = max_requests
        self._stall_seconds = stall_seconds
        self._num_requests: Counter[bool] = Counter()  # By whether they are background work.
        self._max_background = profile.max_sequences

    @property
    def is_healthy(self) -> bool:
        """Whether steps make progress. A hung model leaves the process responsive but useless."""
        started = self._thread.step_started
        is_stalled = started is not None and time.monotonic() - started >= self._stall_seconds
        return self._thread.is_alive and self._loop.is_alive and not is_stalled

    async def generate(
        self, request: ReplicaRequest, slice_seconds: float = 0.0
    ) -> AsyncGenerator[ReplicaOutput, None]:
        """Yields the first text at once, and then an output each `slice_seconds`. A backlog is joined."""
        async with aclosing(self.with_heartbeats(request, slice_seconds, math.inf)) as outputs:
            async for output in outputs:
                if output:
                    yield output

    async def with_heartbeats(
        self, request: ReplicaRequest, slice_seconds: float, heartbeat_seconds: float
    ) -> AsyncGenerator[ReplicaOutput | None, None]:
        """Works like `generate`, but also yields None after each `heartbeat_seconds` without an output."""
        self.require_healthy()
        is_background = request.background is not None
        if is_background and self._num_requests[True] >= self._max_background:
            raise overloaded()
        # A request that comes from a lost replica was already accepted, so a full queue does not refuse it.
        is_new = not (is_background or request.losses)
        if is_new and self._num_requests[False] >= self._max_requests:
            self._thread.count_refused(request)
            raise overloaded()
        event_loop = asyncio.get_running_loop()
        arrivals: asyncio.Queue[ReplicaOutput | ApiError] = asyncio.Queue()

        def deliver(item: ReplicaOutput | ApiError) -> None:
            with suppress(RuntimeError):  # The reader's event loop has closed.
                event_loop.call_soon_threadsafe(arrivals.put_nowait, item)

        self._num_requests[is_background] += 1
        try:
            state = RequestState(request, deliver, slice_seconds)
            needs_table = request.healing_prefix or request.sampling.logprobs is not None
            if request.grammar or request.sampling.adapter or needs_table:
                preparing = asyncio.wrap_future(
                    self._preparing.submit(request.tenant, self._prepare, state)
                )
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
                output = await self._next_output(arrivals, heartbeat_seconds)
                while output and not arrivals.empty():
                    output = output.followed_by(_output_or_raise(arrivals.get_nowait()))
                yield output
                if output and output.finish_reason:
                    return
        finally:
            self._num_requests[is_background] -= 1
            self._thread.cancel(request.id)

    async def is_ready(self) -> bool:
        return self.is_healthy

    async def stats(self) -> list[ReplicaStats]:
        return [replace(self._thread.stats, demand=self.controller.load().demand)]

    async def num_wanted(self) -> int:
        return 1

    def close(self) -> None:
        self._thread.stop(_STOP_SECONDS)
        self._loop.backend.close()

    def _prepare(self, state: RequestState) -> None:
        """Builds the token table, compiles the grammar and loads the adapter, off the engine thread."""
        grammar, adapter = state.request.grammar, state.request.sampling.adapter
        try:
            self._table.token_bytes(0)  # The first call builds the table.
            state.grammar = grammar and CompiledGrammar(grammar, self._table)
            state.adapter = self._loop.adapter(adapter) if adapter else None
        except RequestError as error:
            raise ApiError.of(error) from None

    async def _next_output(
        self, arrivals: asyncio.Queue[ReplicaOutput | ApiError], seconds: float
    ) -> ReplicaOutput | None:
        """Waits up to `seconds` for an output, checking the engine's health meanwhile."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            try:
                async with asyncio.timeout(_HEALTH_POLL_SECONDS):
                    return _output_or_raise(await arrivals.get())
            except TimeoutError:
                self.require_healthy()
        return None

    def require_healthy(self) -> None:
        if not self.is_healthy:
            raise engine_stalled()


def _output_or_raise(item: ReplicaOutput | ApiError) -> ReplicaOutput:
    if isinstance(item, ApiError):
        raise item
    return item
