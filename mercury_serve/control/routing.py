"""Ranks replicas by when each would finish a request."""

import random
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Replica = TypeVar("Replica", bound=Hashable)

_STRETCH_TOKENS = 64  # Prefixes are remembered in stretches of this length.
_MOST_STRETCHES = 4096  # For each replica.
_SHORTLIST = 16
# An estimate for reading an adapter, and for the one that it pushes out being read again.
_ADAPTER_SECONDS = 0.5


class RoutingStats(NamedTuple):
    """What a replica tells its routers. Its own speeds are in it, so unlike hardware compares fairly."""

    requests: float = 0.0
    prefill_tokens: float = 0.0
    prompt_token_seconds: float = 1e-4
    token_seconds: float = 1e-2
    """For an answer that runs alone."""
    token_seconds_per_request: float = 1e-3
    answer_tokens: float = 100.0
    cache_tokens: float = 0.0
    """How much of recent prompts it keeps for reuse."""
    max_adapters: float = 0.0


class RoutingKey(NamedTuple):
    """What routing needs of a request."""

    prompt_tokens: int
    max_tokens: float
    prefixes: Sequence[int] = ()
    adapter: str | None = None

    @classmethod
    def of(
        cls,
        prompt: Sequence[int],
        max_tokens: int | None,
        adapter: str | None = None,
        salt: str = "",
    ) -> "RoutingKey":
        prefixes = [hash((adapter or 0, salt))]  # No cache is shared between adapters or tenants.
        for end in range(_STRETCH_TOKENS, len(prompt), _STRETCH_TOKENS):
            prefixes.append(hash((prefixes[-1], *prompt[end - _STRETCH_TOKENS : end])))
        return cls(len(prompt), max_tokens or float("inf"), prefixes[1:], adapter)


@dataclass
class _Known:
    """Reports are late, so what this router has sent since the last one is counted here."""

    outlook: RoutingStats | None = None
    requests: int = 0
    others_requests: float = 0.0
    reading_until: float = 0.0
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    adapters: OrderedDict[str, None] = field(default_factory=OrderedDict)

    def has_part_of(self, routing_key: RoutingKey) -> bool:
        return routing_key.adapter in self.adapters or any(
            p in self.prefixes for p in routing_key.prefixes[:1]
        )

    def uncached(self, routing_key: RoutingKey) -> int:
        held = next(
            (i for i, p in enumerate(routing_key.prefixes) if p not in self.prefixes),
            len(routing_key.prefixes),
        )
        return routing_key.prompt_tokens - held * _STRETCH_TOKENS


class Router(Generic[Replica]):
    def __init__(self, chance: random.Random | None = None) -> None:
        self._known: dict[Replica, _Known] = {}
        self._typical = RoutingStats()
        self._chance = chance or random.Random()

    def keep(self, replicas: Sequence[Replica]) -> None:
        self._known = {replica: self._known.get(replica) or _Known() for replica in replicas}

    def report(self, replica: Replica, outlook: RoutingStats, now: float) -> None:
        known = self._known[replica]
        if outlook != known.outlook:
            known.outlook = self._typical = outlook
            known.others_requests = max(0.0, outlook.requests - known.requests)
            reading = outlook.prefill_tokens * outlook.prompt_token_seconds
            known.reading_until = max(known.reading_until, now + reading)

    def rank(self, routing_key: RoutingKey, now: float) -> list[Replica]:
        """Earliest finish first. Of a large fleet it ranks a sample, and holders of the prefix or adapter."""
        replicas = list(self._known)
        if len(replicas) > _SHORTLIST:
            self._chance.shuffle(replicas)
            holders = [r for r in replicas[_SHORTLIST:] if self._known[r].has_part_of(routing_key)]
            replicas = replicas[:_SHORTLIST] + holders[:_SHORTLIST]
        return sorted(
            replicas, key=lambda replica: self._finish(self._known[replica], routing_key, now)
        )

    def sent(self, replica: Replica, routing_key: RoutingKey, now: float) -> None:
        if (known := self._known.get(replica)) is None:
            return
        outlook = known.outlook or self._typical
        known.requests += 1
        reading = known.uncached(routing_key) * outlook.prompt_token_seconds
        known.reading_until = max(now, known.reading_until) + reading
        # As in the replica, a prefix is dropped from its end.
        for prefix in reversed(routing_key.prefixes):
            known.prefixes[prefix] = None
            known.prefixes.move_to_end(prefix)
        while len(known.prefixes) > min(_MOST_STRETCHES, outlook.cache_tokens / _STRETCH_TOKENS):
            known.prefixes.popitem(last=False)
        if routing_key.adapter:
            known.adapters[routing_key.adapter] = None
            known.adapters.move_to_end(routing_key.adapter)
        while len(known.adapters) > max(1, outlook.max_adapters):
            known.adapters.popitem(last=False)

    def ended(self, replica: Replica) -> None:
        if known := self._known.get(replica):
            known.requests = max(0, known.requests - 1)

    def _finish(self, known: _Known, routing_key: RoutingKey, now: float) -> float:
        # One that has just started is like the others, and idle.
        outlook = known.outlook or self._typical
        beside = known.requests + known.others_requests
        per_token = outlook.token_seconds + beside * outlook.token_seconds_per_request
        # The same length for every replica, or one that has seen short answers would look fast.
        length = min(routing_key.max_tokens, self._typical.answer_tokens)
        reading = (
            max(0.0, known.reading_until - now)
            + known.uncached(routing_key) * outlook.prompt_token_seconds
        )
        is_cold = routing_key.adapter is not None and routing_key.adapter not in known.adapters
        return reading + length * per_token + is_cold * _ADAPTER_SECONDS
