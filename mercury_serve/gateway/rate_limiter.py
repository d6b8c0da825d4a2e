"""Each tenant's allowance of requests and tokens, which refills evenly over a minute."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mercury_serve.protocol.access import Key, tenant_of
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.responses import ChoiceDelta, ResponseBuilder

_TOKENS_A_CHARGE = 16  # A shared ledger is a call away, so growth is charged in steps.


class Rates(NamedTuple):
    allowance: str = ""
    """Its name."""
    requests: int | None = None
    tokens: int | None = None

    @classmethod
    def of(cls, key: Key | None, for_batches: bool = False) -> "Rates":
        """Batch rows have an allowance of their own, so that a job never gets live requests refused."""
        if key is None:
            return cls()
        if not for_batches:
            return cls(tenant_of(key), key.requests_per_minute, key.tokens_per_minute)
        requests = key.batch_requests_per_minute or key.requests_per_minute
        tokens = key.batch_tokens_per_minute or key.tokens_per_minute
        return cls(f"{tenant_of(key)}/batches", requests, tokens)


class RateLimiter(Protocol):
    async def take(self, rates: Rates, tokens: int) -> ApiError | None:
        """Charge a request, or say why not."""

    async def settle(self, rates: Rates, tokens: int) -> None:
        """Charge what a request used beyond what was taken for it. Less than 0 gives back."""


@dataclass
class _Spent:
    amount: float = 0.0
    at: float = 0.0

    def left(self, per_minute: int, now: float) -> float:
        self.amount, self.at = max(0.0, self.amount - (now - self.at) * per_minute / 60), now
        return per_minute - self.amount


class LocalRateLimiter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._spent: dict[tuple[str, str], _Spent] = {}

    async def take(self, rates: Rates, tokens: int) -> ApiError | None:
        """A request larger than a minute's tokens waits for all of them, and leaves a debt."""
        now, charges = self._clock(), []
        for kind, limit, cost in (
            ("requests", rates.requests, 1),
            ("tokens", rates.tokens, tokens),
        ):
            if limit:
                spent = self._spent.setdefault((rates.allowance, kind), _Spent(at=now))
                if (short := min(cost, limit) - spent.left(limit, now)) > 0:
                    message = f"this key has used its {limit} {kind} a minute"
                    return ApiError(429, message, "rate_limit_reached", None, 60 * short / limit)
                charges.append((spent, cost))
        for spent, cost in charges:
            spent.amount += cost
        return None

    async def settle(self, rates: Rates, tokens: int) -> None:
        if rates.tokens:
            spent = self._spent.setdefault((rates.allowance, "tokens"), _Spent(at=self._clock()))
            spent.left(rates.tokens, self._clock())
            spent.amount = max(0.0, spent.amount + tokens)


class Account:
    """One request's charges: what it states at the start, more as its answer grows, and the rest at the end."""

    def __init__(self, rate_limiter: RateLimiter, rates: Rates) -> None:
        self._rate_limiter, self._rates = rate_limiter, rates
        self._charged = 0

    async def open(self, tokens: int) -> ApiError | None:
        is_limited = self._rates.requests or self._rates.tokens
        refusal = await self._rate_limiter.take(self._rates, tokens) if is_limited else None
        self._charged = 0 if refusal else tokens
        return refusal

    async def following(
        self, changes: AsyncGenerator[ChoiceDelta, None], reply: ResponseBuilder
    ) -> AsyncGenerator[ChoiceDelta, None]:
        """Its reader adds each change to `reply`."""
        async with aclosing(changes):
            async for change in changes:
                yield change
                used = reply.usage()["total_tokens"] if self._rates.tokens else 0
                if used >= self._charged + _TOKENS_A_CHARGE:
                    await self.settle(used)

    async def settle(self, used: int) -> None:
        owed, self._charged = used - self._charged, used
        if self._rates.tokens and owed:
            await self._rate_limiter.settle(self._rates, owed)
