"""Limits each tenant's requests and tokens with token buckets that refill evenly over a minute."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mercury_serve.gateway.core.reply import ChoiceDelta, Reply
from mercury_serve.protocol.access import Key, tenant_of
from mercury_serve.protocol.errors import ApiError

# A shared rate limiter costs a remote call, so tokens are charged in groups.
_TOKENS_PER_CHARGE = 16


class Rates(NamedTuple):
    """The requests and tokens allowed per minute (None for no limit), and the name of their allowance."""

    allowance: str = ""
    requests: int | None = None
    tokens: int | None = None

    @classmethod
    def of(cls, key: Key | None, for_batches: bool = False) -> "Rates":
        """Batch rows have a separate allowance, so that a batch job never gets live requests refused."""
        if key is None:
            return cls()
        if not for_batches:
            return cls(tenant_of(key), key.requests_per_minute, key.tokens_per_minute)
        requests = key.batch_requests_per_minute or key.requests_per_minute
        tokens = key.batch_tokens_per_minute or key.tokens_per_minute
        return cls(f"{tenant_of(key)}/batches", requests, tokens)

    def costs(self, tokens: int) -> list[tuple[str, int, int]]:
        """Returns each limit that is set: its kind, its size, and what a request of `tokens` takes of it."""
        each = (("requests", self.requests, 1), ("tokens", self.tokens, tokens))
        return [(kind, limit, cost) for kind, limit, cost in each if limit]


class RateLimiter(Protocol):
    """Tracks what each allowance has spent, in this process or in one that several gateways share."""

    async def check(self, rates: Rates, tokens: int) -> ApiError | None:
        """Returns the 429 that `take` would, and charges nothing."""

    async def take(self, rates: Rates, tokens: int) -> ApiError | None:
        """Charges one request and `tokens`. If the allowance is short, it charges nothing and returns a 429."""

    async def settle(self, rates: Rates, tokens: int) -> None:
        """Charges the tokens that a request used beyond those taken for it. A negative number refunds."""


@dataclass
class _Bucket:
    spent: float = 0.0
    at: float = 0.0

    def refill(self, per_minute: int, now: float) -> float:
        """Credits the time since the last call, and returns what is left to spend."""
        self.spent, self.at = max(0.0, self.spent - (now - self.at) * per_minute / 60), now
        return per_minute - self.spent


class LocalRateLimiter:
    """A `RateLimiter` that keeps its buckets in this process."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[tuple[str, str], _Bucket] = {}

    async def check(self, rates: Rates, tokens: int) -> ApiError | None:
        """A request for more than a minute's tokens is admitted once the bucket is full, and leaves a debt."""
        now = self._clock()
        for kind, limit, cost in rates.costs(tokens):
            bucket = self._buckets.setdefault((rates.allowance, kind), _Bucket(at=now))
            if (short := min(cost, limit) - bucket.refill(limit, now)) > 0:
                message = f"this key has used its {limit} {kind} a minute"
                return ApiError(429, message, "rate_limit_reached", None, 60 * short / limit)
        return None

    async def take(self, rates: Rates, tokens: int) -> ApiError | None:
        if refusal := await self.check(rates, tokens):
            return refusal
        for kind, _, cost in rates.costs(tokens):
            self._buckets[rates.allowance, kind].spent += cost
        return None

    async def settle(self, rates: Rates, tokens: int) -> None:
        if rates.tokens:
            now = self._clock()
            bucket = self._buckets.setdefault((rates.allowance, "tokens"), _Bucket(at=now))
            bucket.refill(rates.tokens, now)
            bucket.spent = max(0.0, bucket.spent + tokens)


class Account:
    """Charges one request: its stated tokens at first, more as its answer grows, and the rest at the end."""

    def __init__(self, rate_limiter: RateLimiter, rates: Rates) -> None:
        self._rate_limiter, self._rates = rate_limiter, rates
        self._charged = 0

    @property
    def is_limited(self) -> bool:
        return bool(self._rates.requests or self._rates.tokens)

    async def require_room(self, tokens: int = 1) -> None:
        """Raises the 429 that `open` would return for a request of at least this many tokens."""
        if self.is_limited and (refusal := await self._rate_limiter.check(self._rates, tokens)):
            raise refusal

    async def open(self, tokens: int) -> ApiError | None:
        refusal = await self._rate_limiter.take(self._rates, tokens) if self.is_limited else None
        self._charged = 0 if refusal else tokens
        return refusal

    async def following(
        self, deltas: AsyncGenerator[ChoiceDelta, None], reply: Reply
    ) -> AsyncGenerator[ChoiceDelta, None]:
        """Passes the deltas on, and charges as they grow. The consumer must add each one to `reply`."""
        async with aclosing(deltas):
            async for delta in deltas:
                yield delta
                used = reply.usage().total if self._rates.tokens else 0
                if used >= self._charged + _TOKENS_PER_CHARGE:
                    await self.settle(used)

    async def settle(self, used: int) -> None:
        difference, self._charged = used - self._charged, used
        if self._rates.tokens and difference:
            await self._rate_limiter.settle(self._rates, difference)
