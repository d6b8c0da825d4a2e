"""The gateway's client for one model's Ray Serve replicas."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from itertools import count
from typing import Any

from grpc import RpcError
from ray import serve
from ray.exceptions import RayActorError, RayError, TaskCancelledError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from mercury_serve.config import Settings
from mercury_serve.deploy import ray_compat
from mercury_serve.deploy.replica import HEARTBEAT_SECONDS
from mercury_serve.protocol.errors import ApiError, not_ready, overloaded, replica_lost, too_late
from mercury_serve.protocol.replica import ReplicaRequest, ReplicaStats, RequestOutput

_ANSWER_SECONDS = 3.0
_FRESH_SECONDS = 0.25
_SERVING = ("RUNNING", "UPDATING", "PENDING_MIGRATION")
_COMING = ("STARTING", "RECOVERING")


class ReplicaStatus:
    """One deployment's replicas. While the controller is away, its last count stands."""

    def __init__(self, deployment: DeploymentHandle[Any]) -> None:
        self._application, self._name = deployment.app_name, deployment.deployment_name
        self._states: Mapping[Any, int] = {}
        self._asking: asyncio.Task[None] | None = None
        self._asked = 0.0

    async def num_serving(self) -> int:
        return await self._count(_SERVING)

    async def num_wanted(self) -> int:
        return await self._count(_SERVING + _COMING)

    async def _count(self, states: tuple[str, ...]) -> int:
        now = time.monotonic()
        if self._asking is None or (self._asking.done() and now - self._asked > _FRESH_SECONDS):
            self._asking = asyncio.create_task(asyncio.to_thread(self._ask), context=Context())
            self._asked = now
        await asyncio.wait([self._asking], timeout=max(0, self._asked + _ANSWER_SECONDS - now))
        return sum(count for state, count in self._states.items() if state in states)

    def _ask(self) -> None:
        with suppress(Exception):  # Ray has many ways to say that the controller is gone.
            deployments = serve.status().applications[self._application].deployments
            self._states = deployments[self._name].replica_states


async def ask_all(deployment: DeploymentHandle[Any], method: str) -> list[list[Any]]:
    """The lists with which its replicas answer in time."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            calls = await ray_compat.call_each_replica(deployment, method)
    except Exception:
        return []
    waits = (asyncio.wait_for(call.get_async(), _ANSWER_SECONDS) for call in calls)
    replies = await asyncio.gather(*waits, return_exceptions=True)
    return [reply for reply in replies if isinstance(reply, list)]


# A node that loses power or its network closes no connection.
_SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS
_RETRY_SECONDS = 0.25
_GONE = (RayActorError, RpcError, TaskCancelledError, TimeoutError, StopAsyncIteration)


class RayReplicaClient:
    def __init__(
        self, replicas: DeploymentHandle[Any], settings: Settings, vocabulary: str
    ) -> None:
        self.settings = settings
        self._replicas, self._vocabulary = replicas, vocabulary
        self._streaming = replicas.options(method_name="generate", stream=True)
        self._status = ReplicaStatus(replicas)
        self._polling: asyncio.Task[list[list[ReplicaStats]]] | None = None
        self._awake_until = 0.0
        self._waking: asyncio.Task[None] | None = None
        self._waking_since = 0.0

    async def generate(self, job: ReplicaRequest) -> AsyncGenerator[RequestOutput, None]:
        """Raises `replica_lost` only if a replica had taken the job."""
        response, ended = await self._hand_over(job), False
        try:
            while not ended:
                item = await _next(response, _SILENCE_SECONDS)
                self._awake_until = time.monotonic() + self.settings.scale_down_seconds
                if isinstance(item, ApiError):
                    ended = True
                    raise item
                if item:
                    ended = item.finish_reason is not None
                    yield item
        except _GONE as error:
            raise replica_lost() from error
        finally:
            if not ended:
                response.cancel()

    async def is_ready(self) -> bool:
        return self.settings.min_replicas == 0 or await self._status.num_serving() > 0

    async def stats(self) -> list[ReplicaStats]:
        # Asking would wake a fleet that has scaled to zero.
        if not await self._status.num_serving():
            return []
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(ask_all(self._replicas, "stats"), context=Context())
        return [stats for reply in await asyncio.shield(self._polling) for stats in reply]

    async def num_wanted(self) -> int:
        return await self._status.num_wanted()

    async def _hand_over(self, job: ReplicaRequest) -> Any:
        """Offer the job until a replica takes it. One that is dead or hung may be routed to for a while."""
        due = math.inf
        if job.deadline_seconds and not job.resume:
            due = job.arrived + job.deadline_seconds
            if await self._is_asleep() and (wait := self._wake()) > job.deadline_seconds:
                raise too_late(wait)
        # Only trouble starts this clock: a sleeping fleet may take longer to get its node.
        give_up = time.time() + self.settings.failover_seconds if job.losses else math.inf
        for offer in count():
            # A replica may still hold an earlier offer, under its id.
            name = f"{job.id}.{job.losses}.{offer}" if job.losses or offer else job.id
            seconds = min(_SILENCE_SECONDS, min(due, give_up) - time.time())
            try:
                return await self._offer(
                    replace(job, id=name, vocabulary=self._vocabulary), seconds
                )
            except DeploymentUnavailableError:
                break
            except BackPressureError:
                if not job.losses:
                    raise overloaded() from None
            except TimeoutError:
                pass
            except (ApiError, *_GONE):
                give_up = min(give_up, time.time() + self.settings.failover_seconds)
            if time.time() >= due:
                raise too_late(self._wake() if await self._is_asleep() else 1.0)
            if time.time() >= give_up:
                break
            await asyncio.sleep(_RETRY_SECONDS)
        raise not_ready()

    async def _offer(self, job: ReplicaRequest, seconds: float) -> Any:
        response = ray_compat.call_apart(self._streaming, job)
        try:
            if refusal := await _next(response, seconds):
                raise refusal
        except BaseException:
            response.cancel()
            raise
        return response

    async def _is_asleep(self) -> bool:
        return (
            self.settings.min_replicas == 0
            and time.monotonic() > self._awake_until
            and not await self._status.num_serving()
        )

    def _wake(self) -> float:
        """A refused request must start the fleet all the same. Returns the seconds expected until then."""

        async def call() -> None:
            with suppress(RayError, BackPressureError, DeploymentUnavailableError):
                await self._replicas.options(method_name="wake").remote()

        if self._waking is None or self._waking.done():
            self._waking = asyncio.create_task(call(), context=Context())
            self._waking_since = time.monotonic()
        return self._waking_since + self.settings.startup_seconds - time.monotonic()


async def _next(response: Any, seconds: float) -> Any:
    async with asyncio.timeout(seconds):
        return await anext(response)
