"""Each key's allowance of requests and tokens, which refills evenly over a minute."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mercury_serve.protocol.errors import ApiError


class Rates(NamedTuple):
    key: str = ""
    requests: int | None = None
    tokens: int | None = None


class Ledger(Protocol):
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


class LocalLedger:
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
                spent = self._spent.setdefault((rates.key, kind), _Spent(at=now))
                if (short := min(cost, limit) - spent.left(limit, now)) > 0:
                    message = f"this key has used its {limit} {kind} a minute"
                    return ApiError(429, message, "rate_limit_reached", None, 60 * short / limit)
                charges.append((spent, cost))
        for spent, cost in charges:
            spent.amount += cost
        return None

    async def settle(self, rates: Rates, tokens: int) -> None:
        if rates.tokens:
            spent = self._spent.setdefault((rates.key, "tokens"), _Spent(at=self._clock()))
            spent.left(rates.tokens, self._clock())
            spent.amount = max(0.0, spent.amount + tokens)
