"""The client of the `Ledger` deployment, the rate limiter that several gateways share."""

import asyncio
import logging
from typing import Any

from grpc import RpcError
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from mercury_serve.gateway.core.rate_limiter import LocalRateLimiter, Rates
from mercury_serve.protocol.errors import ApiError

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 2.0


class SharedRateLimiter:
    """Calls the shared rate limiter. While that is unreachable, each gateway applies the limits on its own."""

    def __init__(self, rate_limiter: DeploymentHandle[Any]) -> None:
        self._shared, self._local = rate_limiter, LocalRateLimiter()

    async def check(self, rates: Rates, tokens: int) -> ApiError | None:
        refusal: ApiError | None = await self._call("check", rates, tokens)
        return refusal

    async def take(self, rates: Rates, tokens: int) -> ApiError | None:
        refusal: ApiError | None = await self._call("take", rates, tokens)
        return refusal

    async def settle(self, rates: Rates, tokens: int) -> None:
        await self._call("settle", rates, tokens)

    async def _call(self, method: str, rates: Rates, tokens: int) -> Any:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await getattr(self._shared, method).remote(rates, tokens)
        except (RayError, RayServeException, RpcError, TimeoutError):
            logger.warning("The ledger did not answer; this gateway counts on its own")
            return await getattr(self._local, method)(rates, tokens)
