"""Ranks replicas by whether each would meet a request's objectives, and by when it would finish."""

import math
import random
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Replica = TypeVar("Replica", bound=Hashable)

_BLOCK_TOKENS = 64  # Prefixes are hashed and remembered in blocks of this length.
_MAX_BLOCKS = 4096  # For each replica.
_SHORTLIST = 16
_ADAPTER_SECONDS = 0.5  # An estimate for loading an adapter, and reloading the one that it evicts.


class RoutingStats(NamedTuple):
    """What a replica reports to routers. It includes speeds, so that different hardware compares fairly."""

    requests: float = 0.0
    prefill_tokens: float = 0.0
    prompt_token_seconds: float = 1e-4
    token_seconds: float = 1e-2
    """The time per token of an answer that runs alone. Each other request adds `token_seconds_per_request`."""
    token_seconds_per_request: float = 1e-3
    answer_tokens: float = 100.0
    cache_tokens: float = 0.0
    """How many tokens of recent prompts the prefix cache can hold."""
    max_adapters: float = 0.0


class RoutingKey(NamedTuple):
    """What a router needs to know of a request. `prefixes` has a hash of the prompt up to each block's end."""

    prompt_tokens: int
    max_tokens: float
    prefixes: Sequence[int] = ()
    adapter: str | None = None
    ttft: float = math.inf
    tpot: float = math.inf

    @classmethod
    def of(
        cls,
        prompt: Sequence[int],
        max_tokens: int | None,
        adapter: str | None = None,
        salt: str = "",
    ) -> "RoutingKey":
        prefixes = [hash((adapter or 0, salt))]  # No cache is shared between adapters or tenants.
        for end in range(_BLOCK_TOKENS, len(prompt), _BLOCK_TOKENS):
            prefixes.append(hash((prefixes[-1], *prompt[end - _BLOCK_TOKENS : end])))
        return cls(len(prompt), max_tokens or math.inf, prefixes[1:], adapter)


@dataclass
class _ReplicaView:
    """A router's view of one replica. Reports lag, so it also counts what this router has sent since."""

    stats: RoutingStats | None = None
    requests: int = 0
    others_requests: float = 0.0
    prefill_until: float = 0.0
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    adapters: OrderedDict[str, None] = field(default_factory=OrderedDict)

    def has_prefix_or_adapter(self, key: RoutingKey) -> bool:
        return key.adapter in self.adapters or any(p in self.prefixes for p in key.prefixes[:1])

    def uncached(self, key: RoutingKey) -> int:
        missing = (i for i, prefix in enumerate(key.prefixes) if prefix not in self.prefixes)
        return key.prompt_tokens - next(missing, len(key.prefixes)) * _BLOCK_TOKENS


class Router(Generic[Replica]):
    """Predicts finishing times from each replica's load, speed, prefix cache and loaded adapters."""

    def __init__(self, rng: random.Random | None = None) -> None:
        self._views: dict[Replica, _ReplicaView] = {}
        self._typical = RoutingStats()
        self._rng = rng or random.Random()

    def keep(self, replicas: Sequence[Replica]) -> None:
        self._views = {replica: self._views.get(replica) or _ReplicaView() for replica in replicas}

    def report(self, replica: Replica, stats: RoutingStats, now: float) -> None:
        view = self._views[replica]
        if stats != view.stats:
            view.stats = self._typical = stats
            view.others_requests = max(0.0, stats.requests - view.requests)
            prefill = stats.prefill_tokens * stats.prompt_token_seconds
            view.prefill_until = max(view.prefill_until, now + prefill)

    def rank(self, key: RoutingKey, now: float) -> list[Replica]:
        """Returns replicas, best first: of many, a sample and those with the prefix or adapter."""
        replicas = list(self._views)
        if len(replicas) > _SHORTLIST:
            self._rng.shuffle(replicas)
            rest = replicas[_SHORTLIST:]
            holders = [r for r in rest if self._views[r].has_prefix_or_adapter(key)]
            replicas = replicas[:_SHORTLIST] + holders[:_SHORTLIST]
        return sorted(replicas, key=lambda replica: self._cost(self._views[replica], key, now))

    def sent(self, replica: Replica, key: RoutingKey, now: float) -> None:
        if (view := self._views.get(replica)) is None:
            return
        stats = view.stats or self._typical
        view.requests += 1
        prefill = view.uncached(key) * stats.prompt_token_seconds
        view.prefill_until = max(now, view.prefill_until) + prefill
        # As in the replica's prefix cache, a prefix is evicted from its end.
        for prefix in reversed(key.prefixes):
            view.prefixes[prefix] = None
            view.prefixes.move_to_end(prefix)
        while len(view.prefixes) > min(_MAX_BLOCKS, stats.cache_tokens / _BLOCK_TOKENS):
            view.prefixes.popitem(last=False)
        if key.adapter:
            view.adapters[key.adapter] = None
            view.adapters.move_to_end(key.adapter)
        while len(view.adapters) > max(1, stats.max_adapters):
            view.adapters.popitem(last=False)

    def ended(self, replica: Replica) -> None:
        if view := self._views.get(replica):
            view.requests = max(0, view.requests - 1)

    def _cost(self, view: _ReplicaView, key: RoutingKey, now: float) -> tuple[float, float]:
        """Orders by how far the request would miss its TTFT or TPOT, and then by when it would end."""
        # A replica that has not reported yet is taken to be idle, and as fast as the others.
        stats = view.stats or self._typical
        others = view.requests + view.others_requests
        per_token = stats.token_seconds + others * stats.token_seconds_per_request
        # Use one length for all replicas, or one that has seen short answers would look fast.
        length = min(key.max_tokens, self._typical.answer_tokens)
        prefill = max(0.0, view.prefill_until - now)
        prefill += view.uncached(key) * stats.prompt_token_seconds
        is_cold = key.adapter is not None and key.adapter not in view.adapters
        first = prefill + _ADAPTER_SECONDS if is_cold else prefill
        miss = max(1.0, (first + per_token) / key.ttft, per_token / key.tpot)
        return miss, first + length * per_token
