"""What Ray Serve's replicas and controller say, without waiting long for either."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

_ANSWER_SECONDS = 3.0
_FRESH_SECONDS = 0.25
_SERVING = ("RUNNING", "UPDATING", "PENDING_MIGRATION")
_COMING = ("STARTING", "RECOVERING")


class Census:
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
            # `results_async` would lose every answer to one replica that hangs.
            calls = await deployment.broadcast(method)._fetch_replica_results_async()
    except Exception:
        return []
    waits = (asyncio.wait_for(call.get_async(), _ANSWER_SECONDS) for call in calls)
    replies = await asyncio.gather(*waits, return_exceptions=True)
    return [reply for reply in replies if isinstance(reply, list)]
