"""Decides how many replicas a model needs.

Demand is priced at the quality that requests ask for, and includes refused requests. Measured time would hide
an overload, since the controller shortens it by lowering quality, and quality would then never recover.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

DEMAND_SECONDS = 10
"""Demand is the mean over this long."""
_SPANS = (0.25, 1.0, 2.0)  # The spans of three running averages of demand, in start-up times.
_MAX_GROWTH = 0.1  # A rising trend adds at most this share of the demand to the forecast.
# Spending none of the quality budget for this long shrinks the fleet e times.
_BUDGET_SECONDS = 1200.0
_MAX_LEANNESS = math.log(2.5)
_SHRINK_MARGIN = 0.25  # In replicas. Without it, a budget would start and stop one replica in turn.


class Load(NamedTuple):
    """What a replica tells the autoscaler."""

    demand: float
    """The seconds of work that arrive per second. 1 keeps the replica fully busy."""
    backlog: float
    """The seconds of work that are admitted and not yet done."""
    requests: float
    outcomes: float = 0.0
    """The requests with objectives that end or are refused, per second."""
    loss: float = 0.0
    """The quality that those lost, summed per second. One that missed an objective lost all of it."""


class DemandMeter:
    """Measures an amount per second, such as of work that arrives, over the last `DEMAND_SECONDS`."""

    def __init__(self) -> None:
        self._by_second: deque[list[float]] = deque(maxlen=DEMAND_SECONDS + 1)

    def add(self, now: float, work: float) -> None:
        if not self._by_second or self._by_second[-1][0] != math.floor(now):
            self._by_second.append([math.floor(now), 0.0])
        self._by_second[-1][1] += work

    def rate(self, now: float) -> float:
        since, buckets = now - DEMAND_SECONDS, list(self._by_second)
        inside = (work * min(1.0, max(0.0, second + 1 - since)) for second, work in buckets)
        return sum(inside) / DEMAND_SECONDS


@dataclass(frozen=True, kw_only=True)
class ScalingRules:
    """The settings that the autoscaler follows."""

    target_utilization: float
    startup_seconds: float
    scale_down_seconds: float
    max_sequences: int
    quality_budget: float | None = None


class FleetSnapshot(NamedTuple):
    """The state of a model's replicas at one moment."""

    now: float
    running: int
    target: int
    """Running replicas and those that are starting."""
    loads: Sequence[Load]
    """One from each running replica whose report is fresh."""
    requests: float
    """The requests on all replicas, as the platform counts them."""


class QualityBudget:
    """Shrinks the fleet while requests lose less quality than is allowed, and grows it otherwise."""

    def __init__(self, mean_quality: float) -> None:
        self._allowed = 1 - mean_quality
        self._log_leanness = self._outcomes = self._seconds = 0.0

    @property
    def leanness(self) -> float:
        """The factor by which the fleet is smaller than `target_utilization` alone would make it."""
        return math.exp(self._log_leanness)

    def observe(self, loads: Sequence[Load], seconds: float) -> None:
        outcomes, loss = sum(load.outcomes for load in loads), sum(load.loss for load in loads)
        fade = math.exp(-seconds / _BUDGET_SECONDS)
        self._outcomes = fade * self._outcomes + outcomes * seconds
        self._seconds = fade * self._seconds + seconds
        if self._outcomes:
            # Each request weighs the same, so a burst counts for more than a lull of the same length.
            usual = self._outcomes / self._seconds
            change = (outcomes - loss / self._allowed) / usual * seconds / _BUDGET_SECONDS
            self._log_leanness = min(
                _MAX_LEANNESS, max(-_MAX_LEANNESS, self._log_leanness + change)
            )


class Autoscaler:
    """Scales up at once, and scales down to the highest count wanted in the last `scale_down_seconds`."""

    def __init__(self, rules: ScalingRules) -> None:
        self._rules = rules
        self._peaks: deque[tuple[float, float]] = deque()  # Falling, so the first is the highest.
        self._last: float | None = None
        self._known_target = 0
        self._budget = QualityBudget(rules.quality_budget) if rules.quality_budget else None
        self._averages = [0.0] * len(_SPANS)

    def decide(self, fleet: FleetSnapshot) -> int:
        """Returns the target number of replicas. The caller applies the minimum and the maximum."""
        if self._budget and self._last is not None:
            self._budget.observe(fleet.loads, min(DEMAND_SECONDS, fleet.now - self._last))
        wanted, leanness = self._wanted(fleet), self._budget.leanness if self._budget else 1.0
        # A replica that has not reported may be busy, so nothing is removed then. Replicas that
        # something else added, as when a request wakes a model from zero, are kept too.
        if len(fleet.loads) < max(1, fleet.running) or fleet.target > self._known_target:
            wanted = max(wanted, fleet.target * leanness)
        self._last = fleet.now
        while self._peaks and self._peaks[-1][1] <= wanted:
            self._peaks.pop()
        self._peaks.append((fleet.now, wanted))
        while self._peaks[0][0] < fleet.now - self._rules.scale_down_seconds:
            self._peaks.popleft()
        needed = self._peaks[0][1] / leanness
        target = math.ceil(round(needed, 9))
        if self._budget and needed and target < fleet.target:
            target = math.ceil(needed + _SHRINK_MARGIN)
        self._known_target = max(fleet.target, target)
        return target

    def _wanted(self, fleet: FleetSnapshot) -> float:
        rules = self._rules
        if not fleet.loads:
            return fleet.requests / rules.max_sequences
        share = fleet.running / len(fleet.loads)
        demand, backlog, requests, *_ = (
            share * sum(each) for each in zip(*fleet.loads, strict=True)
        )
        # A new replica is ready only after a start-up, and must then also clear the backlog.
        span = max(DEMAND_SECONDS, rules.startup_seconds)
        expected = self._forecast(fleet.now, demand, span) + backlog / span
        is_idle = not (demand or requests)
        return 0 if is_idle else max(1e-3, expected / rules.target_utilization)

    def _forecast(self, now: float, demand: float, span: float) -> float:
        """Predicts demand one start-up ahead. A spike that would be over by then is left to the controller."""
        elapsed = math.inf if self._last is None else now - self._last
        self._averages = level, recent, earlier = [
            average - math.expm1(-elapsed / (share * span)) * (demand - average)
            for average, share in zip(self._averages, _SPANS, strict=True)
        ]
        # On a steady rise each average lags by its own span, so the last two are one start-up apart.
        return level + min(max(0.0, min(level, recent) - earlier), _MAX_GROWTH * level)
