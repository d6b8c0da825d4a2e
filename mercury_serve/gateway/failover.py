"""Continues a job on another replica when its own is lost, with nothing repeated or missing."""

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
    ReplicaRequest,
    ReplicaStats,
    RequestOutput,
    RequestStats,
)

logger = logging.getLogger(__name__)

_LOSSES = ("replica_lost", "engine_stalled", "shutting_down")
_QUARANTINE_SECONDS = 300.0
_POLL_SECONDS = 1.0


class _Progress:
    """What has been passed on of one job."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._characters = 0
        self._start: ResumeRecord | None = None
        self._stats: RequestStats | None = None

    def add(self, delta: RequestOutput) -> RequestOutput:
        """The wait and the cached tokens that a caller is told stay those of the first replica."""
        self.tokens += delta.tokens
        self._characters += len(delta.text)
        self._start = self._start or delta.start
        first = self._stats or delta.stats
        self._stats = delta.stats._replace(
            queue_ms=first.queue_ms, cached_tokens=first.cached_tokens
        )
        return replace(delta, stats=self._stats)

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
    """A fleet whose jobs outlive `retries` replicas each.

    A job that has outlived two may be what kills them, but so may any that ran beside it. It waits until
    a replica can be spared, and has its last try with no other suspect. If that fails too, its prompt is
    refused for a while, since clients send a failed one again.
    """

    def __init__(
        self,
        client: ReplicaClient,
        retries: int,
        patience_seconds: float,
        count: Callable[[str], None],
    ) -> None:
        """`count` is told of each loss whether the job was `moved` or `given_up`."""
        self._client, self._retries, self._count = client, retries, count
        self._patience_seconds = patience_seconds
        self._quarantined: dict[int, float] = {}
        self._suspects: Counter[int] = Counter()
        self._trial, self._verdicts = asyncio.Lock(), 0

    async def generate(self, job: ReplicaRequest) -> AsyncGenerator[RequestOutput, None]:
        progress = _Progress()
        while True:
            async with self._turn(job) as is_alone, aclosing(self._client.generate(job)) as deltas:
                try:
                    async for delta in deltas:
                        yield progress.add(delta)
                    return
                except ApiError as error:
                    if error.code not in _LOSSES:
                        raise
                    job = replace(job, resume=progress.record(), losses=job.losses + 1)
                    self._judge(job, error, is_alone)
                    current_context().failovers.append(
                        FailoverEvent(time.time_ns(), error.code, len(progress.tokens))
                    )

    async def is_ready(self) -> bool:
        return await self._client.is_ready()

    async def stats(self) -> list[ReplicaStats]:
        return await self._client.stats()

    async def num_wanted(self) -> int:
        return await self._client.num_wanted()

    @asynccontextmanager
    async def _turn(self, job: ReplicaRequest) -> AsyncIterator[bool]:
        """Waits until the job may run, and yields whether it runs with no other suspect."""
        self._refuse_quarantined(job)
        is_last_try = job.losses >= max(2, self._retries)
        if not (is_last_try or (self._suspects and _identity(job) in self._suspects)):
            if job.losses > 1:
                await self._until_one_can_be_spared()
            yield False
            return
        self._suspects[identity := _identity(job)] += 1
        try:
            verdicts = self._verdicts
            async with self._trial:
                self._refuse_quarantined(job)
                await self._until_one_can_be_spared()
                if self._verdicts == verdicts:
                    yield True
                    return
        finally:
            self._suspects -= Counter([identity])
        yield False  # Another was found to be the cause meanwhile.

    def _refuse_quarantined(self, job: ReplicaRequest) -> None:
        if self._quarantined and self._quarantined.get(_identity(job), 0) > time.monotonic():
            raise _quarantined()

    def _judge(self, job: ReplicaRequest, loss: ApiError, was_alone: bool) -> None:
        """Raises if the job is not to be moved."""
        is_unproven = self._retries >= 2 and not (was_alone and job.losses > self._retries)
        if job.losses <= self._retries or is_unproven:
            self._count("moved")
            logger.warning("Request %s is moved to another replica: %s", job.id, loss.code)
            return
        self._count("given_up")
        logger.error("Request %s is given up; replicas lost under it: %d", job.id, job.losses)
        if not was_alone:
            raise loss
        now = time.monotonic()
        self._quarantined = {key: until for key, until in self._quarantined.items() if until > now}
        self._quarantined[_identity(job)] = now + _QUARANTINE_SECONDS
        self._verdicts += 1
        raise _quarantined()

    async def _until_one_can_be_spared(self) -> None:
        try:
            async with asyncio.timeout(self._patience_seconds):
                while len(await self.stats()) < min(2, await self.num_wanted()):
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise replica_lost() from None


def _identity(job: ReplicaRequest) -> int:
    return hash((tuple(job.prompt), job.grammar, job.sampling.adapter, job.cache_salt))


def _quarantined() -> ApiError:
    message = "several replicas died while they held this prompt, so it is refused for five minutes"
    return ApiError(500, message, "request_quarantined")
