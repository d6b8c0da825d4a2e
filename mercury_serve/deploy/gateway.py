"""The Gateway deployment: the HTTP application, with Ray Serve's replicas as its fleet."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from mercury_serve.api.app import Api
from mercury_serve.config import Settings
from mercury_serve.protocol.errors import ApiError, overloaded
from mercury_serve.protocol.generation import Delta, Job, WorkerStats
from mercury_serve.text.model_text import ModelText

_STATS_SECONDS = 5.0


class RayFleet:
    def __init__(self, replicas: DeploymentHandle[Any], may_sleep: bool) -> None:
        self._replicas = replicas
        self._streaming = replicas.options(method_name="generate", stream=True)
        self._may_sleep = may_sleep

    async def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        response: Any = self._streaming.remote(job)
        ended = False
        try:
            async for item in response:
                ended = isinstance(item, ApiError) or item.ending is not None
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
        try:
            async with asyncio.timeout(_STATS_SECONDS):
                replies = await self._replicas.broadcast("stats").results_async(
                    return_exceptions=True
                )
        except TimeoutError:
            return []
        return [stats for reply in replies if isinstance(reply, list) for stats in reply]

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
    def __init__(self, settings: Settings, replicas: DeploymentHandle[Any]) -> None:
        self._api = Api(
            settings, ModelText.load(settings), RayFleet(replicas, settings.min_replicas == 0)
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app

    async def drain(self, seconds: float) -> None:
        await self._api.traffic.drain(seconds)
