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
from mercury_serve.deploy.deployments.replica import HEARTBEAT_SECONDS
from mercury_serve.protocol.errors import (
    ApiError,
    deadline_unreachable,
    not_ready,
    overloaded,
    replica_lost,
)
from mercury_serve.protocol.replica import ReplicaOutput, ReplicaRequest, ReplicaStats

_TIMEOUT_SECONDS = 3.0
_CACHE_SECONDS = 0.25
_SERVING = ("RUNNING", "UPDATING", "PENDING_MIGRATION")
_STARTING = ("STARTING", "RECOVERING")
# A node that loses power or its network closes no connection, so only silence reveals the loss.
_SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS
_RETRY_SECONDS = 0.25
_OFFER_SECONDS = 1.0
_GONE = (RayActorError, RpcError, TaskCancelledError, TimeoutError, StopAsyncIteration)


class ReplicaStatus:
    """Counts a deployment's replicas. While Serve's controller is unreachable, the last count is used."""

    def __init__(self, deployment: DeploymentHandle[Any]) -> None:
        self._application, self._name = deployment.app_name, deployment.deployment_name
        self._states: Mapping[Any, int] = {}
        self._asking: asyncio.Task[None] | None = None
        self._asked = 0.0

    async def num_serving(self) -> int:
        return await self._count(_SERVING)

    async def num_wanted(self) -> int:
        return await self._count(_SERVING + _STARTING)

    async def _count(self, states: tuple[str, ...]) -> int:
        now = time.monotonic()
        if self._asking is None or (self._asking.done() and now - self._asked > _CACHE_SECONDS):
            self._asking = asyncio.create_task(asyncio.to_thread(self._ask), context=Context())
            self._asked = now
        await asyncio.wait([self._asking], timeout=max(0, self._asked + _TIMEOUT_SECONDS - now))
        return sum(count for state, count in self._states.items() if state in states)

    def _ask(self) -> None:
        with suppress(Exception):  # Ray has many ways to say that the controller is gone.
            deployments = serve.status().applications[self._application].deployments
            self._states = deployments[self._name].replica_states


async def ask_all(deployment: DeploymentHandle[Any], method: str) -> list[list[Any]]:
    """Calls a method that returns a list on every replica, and returns the lists that arrive in time."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            calls = await ray_compat.call_each_replica(deployment, method)
    except Exception:
        return []
    waits = (asyncio.wait_for(call.get_async(), _TIMEOUT_SECONDS) for call in calls)
    replies = await asyncio.gather(*waits, return_exceptions=True)
    return [reply for reply in replies if isinstance(reply, list)]


class RayReplicaClient:
    """The `ReplicaClient` for a Ray Serve deployment. It detects a lost replica, and `Failover` recovers."""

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

    async def generate(self, request: ReplicaRequest) -> AsyncGenerator[ReplicaOutput, None]:
        """Streams a request's outputs. Raises `replica_lost` only if a replica had accepted the request."""
        response, ended = await self._submit(request), False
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

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings

    async def is_ready(self) -> bool:
        return self.settings.min_replicas == 0 or await self._status.num_serving() > 0

    async def stats(self) -> list[ReplicaStats]:
        # A call would wake a deployment that has scaled to zero.
        if not await self._status.num_serving():
            return []
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(ask_all(self._replicas, "stats"), context=Context())
        return [stats for reply in await asyncio.shield(self._polling) for stats in reply]

    async def num_wanted(self) -> int:
        return await self._status.num_wanted()

    async def require_loadable(self) -> None:
        """Waits until a replica has loaded the model, which starts one if the model may scale to zero."""
        await self._replicas.options(method_name="wake").remote()

    async def _submit(self, request: ReplicaRequest) -> Any:
        """Offers the request until a replica accepts it. Serve may route to a dead or hung one for a while."""
        due = math.inf
        allowed = min(request.objectives.deadline, request.objectives.ttft)
        if allowed < math.inf and not request.resume:
            # However short the objective, a replica that is free must have the time to accept the request.
            due = max(request.arrived + allowed, time.time() + _OFFER_SECONDS)
            if await self._is_scaled_to_zero() and (wait := self._wake()) > allowed:
                raise deadline_unreachable(wait)
        # Only a failure starts this timeout, because scaling from zero may wait longer than it for a node.
        give_up = time.time() + self.settings.failover_seconds if request.losses else math.inf
        for offer in count():
            # Each offer needs a new id, because a replica may still hold an earlier one.
            name = (
                f"{request.id}.{request.losses}.{offer}" if request.losses or offer else request.id
            )
            seconds = min(_SILENCE_SECONDS, min(due, give_up) - time.time())
            offered = replace(request, id=name, vocabulary=self._vocabulary, sent=time.time())
            try:
                return await self._offer(offered, seconds)
            except DeploymentUnavailableError:
                break
            except BackPressureError:
                if not request.losses:
                    raise overloaded() from None
            except TimeoutError:
                pass
            except (ApiError, *_GONE):
                give_up = min(give_up, time.time() + self.settings.failover_seconds)
            if time.time() >= due:
                raise deadline_unreachable(self._wake() if await self._is_scaled_to_zero() else 1.0)
            if time.time() >= give_up:
                break
            await asyncio.sleep(_RETRY_SECONDS)
        raise not_ready()

    async def _offer(self, request: ReplicaRequest, seconds: float) -> Any:
        response = ray_compat.call_detached(self._streaming, request)
        try:
            if refusal := await _next(response, seconds):
                raise refusal
        except BaseException:
            response.cancel()
            raise
        return response

    async def _is_scaled_to_zero(self) -> bool:
        return (
            self.settings.min_replicas == 0
            and time.monotonic() > self._awake_until
            and not await self._status.num_serving()
        )

    def _wake(self) -> float:
        """Scales up from zero, even for a refused request. Returns the expected wait in seconds."""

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
