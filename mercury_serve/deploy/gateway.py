"""The Gateway deployment: the HTTP application, with Ray Serve's replicas as its fleet."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from contextvars import Context
from functools import cached_property
from typing import Any

from fastapi import FastAPI
from prometheus_client.core import Metric
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from mercury_serve.answers.served import Served
from mercury_serve.api.app import Api
from mercury_serve.config import Settings
from mercury_serve.deploy.ledger import SharedLedger
from mercury_serve.protocol.errors import ApiError, overloaded, too_late
from mercury_serve.protocol.generation import Delta, Job, WorkerStats
from mercury_serve.text.model_text import ModelText

_STATS_SECONDS = 5.0


class RayFleet:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self._replicas = replicas
        self._streaming = replicas.options(method_name="generate", stream=True)
        self._settings = settings
        self._may_sleep = settings.min_replicas == 0
        self._awake_until = 0.0
        self._waking: asyncio.Task[None] | None = None
        self._waking_since = 0.0

    async def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        must_wake = job.deadline_seconds and await self._is_asleep()
        if must_wake and (wait := self._wake()) > (job.deadline_seconds or 0):
            raise too_late(wait)
        # Serve's router knows a call by the HTTP request in whose context it is made. Two choices of one
        # request would be taken for each other, and one never routed.
        response: Any = Context().run(self._streaming.remote, job)
        ended = False
        try:
            if job.deadline_seconds:
                await self._until_taken(response, job.arrived + job.deadline_seconds - time.time())
            async for item in response:
                ended = isinstance(item, ApiError) or item.finish_reason is not None
                self._awake_until = time.monotonic() + self._settings.scale_down_seconds
                if isinstance(item, ApiError):
                    raise item
                yield item
        except BackPressureError:
            raise overloaded() from None
        except (RayActorError, DeploymentUnavailableError) as error:
            raise ApiError(
                503, "the replica that held this request is gone; retry", "replica_lost"
            ) from error
        finally:
            if not ended:
                response.cancel()

    async def is_ready(self) -> bool:
        return self._may_sleep or await self._num_running() > 0

    async def stats(self) -> list[WorkerStats]:
        if not await self._num_running():  # Asking would wake a fleet that has scaled to zero.
            return []
        return [stats for reply in await _ask_all(self._replicas, "stats") for stats in reply]

    async def _is_asleep(self) -> bool:
        return (
            self._may_sleep
            and time.monotonic() > self._awake_until
            and not await self._num_running()
        )

    def _wake(self) -> float:
        """A refused request must start the fleet all the same. Returns the seconds expected until then."""

        async def call() -> None:
            with suppress(RayError, BackPressureError, DeploymentUnavailableError):
                await self._replicas.options(method_name="wake").remote()

        if self._waking is None or self._waking.done():
            self._waking = asyncio.create_task(call(), context=Context())
            self._waking_since = time.monotonic()
        return self._waking_since + self._settings.startup_seconds - time.monotonic()

    async def _until_taken(self, response: Any, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await anext(response)
        except TimeoutError:
            raise too_late(self._wake() if await self._is_asleep() else 1.0) from None

    async def _num_running(self) -> int:
        application = (await asyncio.to_thread(serve.status)).applications.get(
            self._replicas.app_name
        )
        deployment = (
            application.deployments.get(self._replicas.deployment_name) if application else None
        )
        return (
            sum(count for state, count in deployment.replica_states.items() if state == "RUNNING")
            if deployment
            else 0
        )


class Gateway:
    def __init__(
        self,
        models: Sequence[Settings],
        ledger: DeploymentHandle[Any] | None,
        *replicas: DeploymentHandle[Any],
    ) -> None:
        pairs = zip(models, replicas, strict=True)
        served = [
            Served(each, ModelText.load(each), RayFleet(handle, each)) for each, handle in pairs
        ]
        self._context = serve.get_replica_context()
        if models[0].gateways == 1:
            self._api = Api(served)
        else:
            shared = SharedLedger(ledger) if ledger else None
            self._api = Api(served, shared, self._counts_of_all, self._context.replica_id.unique_id)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app

    async def drain(self, seconds: float) -> None:
        await self._api.drain(seconds)

    async def counts(self) -> list[Metric]:
        return self._api.metrics.counts()

    async def _counts_of_all(self) -> list[list[Metric]]:
        return await _ask_all(self._peers, "counts")

    @cached_property
    def _peers(self) -> DeploymentHandle[Any]:
        return serve.get_deployment_handle(self._context.deployment, self._context.app_name)


async def _ask_all(deployment: DeploymentHandle[Any], method: str) -> list[list[Any]]:
    """The lists with which its replicas answer in time."""
    try:
        async with asyncio.timeout(_STATS_SECONDS):
            replies = await deployment.broadcast(method).results_async(return_exceptions=True)
    except TimeoutError:
        return []
    return [reply for reply in replies if isinstance(reply, list)]
