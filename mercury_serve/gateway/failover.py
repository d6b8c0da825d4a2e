"""Resumes a request on another replica when its own is lost, with no text repeated or missing."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from mercury_engines.state.request import ResumeRecord
from mercury_serve.protocol.context import FailoverEvent, current_context
from mercury_serve.protocol.errors import ApiError, replica_lost
from mercury_serve.protocol.replica import (
    ReplicaClient,
    ReplicaOutput,
    ReplicaRequest,
    ReplicaStats,
    RequestStats,
)

logger = logging.getLogger(__name__)

_LOSS_CODES = ("replica_lost", "engine_stalled", "shutting_down")
_QUARANTINE_SECONDS = 300.0
_POLL_SECONDS = 1.0


class _Progress:
    """What one request has sent to its caller so far, from which another replica can resume it."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._characters = 0
        self._start: ResumeRecord | None = None
        self._stats: RequestStats | None = None

    def add(self, output: ReplicaOutput) -> ReplicaOutput:
        """Records the output, and returns it with the first replica's queue time and cached tokens."""
        self.tokens += output.tokens
        self._characters += len(output.text)
        self._start = self._start or output.start
        first = self._stats or output.stats
        self._stats = output.stats._replace(
            queue_ms=first.queue_ms, cached_tokens=first.cached_tokens
        )
        return replace(output, stats=self._stats)

    def record(self) -> ResumeRecord | None:
        if self._start is None or self._stats is None:
            return None
        return replace(
            self._start,
            tokens=tuple(self.tokens),
            steps_by_quality=self._stats.steps_by_quality,
            characters_sent=self._characters,
        )


class Failover:
    """Wraps a `ReplicaClient` so that each request survives the loss of `retries` replicas.

    A request that has lost two replicas is a suspect: it may be what crashes them, but so may any request that
    ran beside it. It waits until a replica can be spared, and makes its last attempt apart from other suspects.
    If that fails too, its prompt is quarantined for a while, because clients resend failed requests.
    """

    def __init__(
        self,
        client: ReplicaClient,
        retries: int,
        patience_seconds: float,
        count: Callable[[str], None],
    ) -> None:
        """`count` is called after each loss, with the outcome `moved` or `given_up`."""
        self._client, self._retries, self._count = client, retries, count
        self._patience_seconds = patience_seconds
        self._quarantined: dict[int, float] = {}
        self._suspects: Counter[int] = Counter()
        self._isolation, self._num_convicted = asyncio.Lock(), 0

    async def generate(self, request: ReplicaRequest) -> AsyncGenerator[ReplicaOutput, None]:
        progress = _Progress()
        while True:
            async with (
                self._attempt(request) as is_alone,
                aclosing(self._client.generate(request)) as outputs,
            ):
                try:
                    async for output in outputs:
                        yield progress.add(output)
                    return
                except ApiError as error:
                    if error.code not in _LOSS_CODES:
                        raise
                    request = replace(request, resume=progress.record(), losses=request.losses + 1)
                    self._move_or_give_up(request, error, is_alone)
                    event = FailoverEvent(time.time_ns(), error.code, len(progress.tokens))
                    current_context().failovers.append(event)

    async def is_ready(self) -> bool:
        return await self._client.is_ready()

    async def stats(self) -> list[ReplicaStats]:
        return await self._client.stats()

    async def num_wanted(self) -> int:
        return await self._client.num_wanted()

    @asynccontextmanager
    async def _attempt(self, request: ReplicaRequest) -> AsyncIterator[bool]:
        """Waits until the request may run, and yields whether it is isolated from all other suspects."""
        self._refuse_quarantined(request)
        is_last_try = request.losses >= max(2, self._retries)
        if not (is_last_try or (self._suspects and _prompt_key(request) in self._suspects)):
            if request.losses > 1:
                await self._wait_for_spare_replica()
            yield False
            return
        self._suspects[key := _prompt_key(request)] += 1
        try:
            num_convicted = self._num_convicted
            async with self._isolation:
                self._refuse_quarantined(request)
                await self._wait_for_spare_replica()
                if self._num_convicted == num_convicted:
                    yield True
                    return
        finally:
            self._suspects -= Counter([key])
        yield False  # Meanwhile, another request was found to be the cause.

    def _refuse_quarantined(self, request: ReplicaRequest) -> None:
        if self._quarantined and self._quarantined.get(_prompt_key(request), 0) > time.monotonic():
            raise _quarantined()

    def _move_or_give_up(self, request: ReplicaRequest, loss: ApiError, was_alone: bool) -> None:
        """Returns if the request may be retried. Otherwise it raises, and quarantines a proven cause."""
        is_unproven = self._retries >= 2 and not (was_alone and request.losses > self._retries)
        if request.losses <= self._retries or is_unproven:
            self._count("moved")
            logger.warning("Request %s is moved to another replica: %s", request.id, loss.code)
            return
        self._count("given_up")
        message = "Request %s is given up; replicas lost under it: %d"
        logger.error(message, request.id, request.losses)
        if not was_alone:
            raise loss
        now = time.monotonic()
        self._quarantined = {key: until for key, until in self._quarantined.items() if until > now}
        self._quarantined[_prompt_key(request)] = now + _QUARANTINE_SECONDS
        self._num_convicted += 1
        raise _quarantined()

    async def _wait_for_spare_replica(self) -> None:
        try:
            async with asyncio.timeout(self._patience_seconds):
                while len(await self.stats()) < min(2, await self.num_wanted()):
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise replica_lost() from None


def _prompt_key(request: ReplicaRequest) -> int:
    adapter = request.sampling.adapter
    return hash((tuple(request.prompt), request.grammar, adapter, request.cache_salt))


def _quarantined() -> ApiError:
    message = "several replicas died while they held this prompt, so it is refused for five minutes"
    return ApiError(500, message, "request_quarantined")
