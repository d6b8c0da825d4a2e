"""Runs one policy over a scenario.

A scaled trace can hold tens of millions of requests, so only a sample of the running replicas is simulated.
Each gets one replica's share of the traffic, while the autoscaler sizes the whole fleet.
"""

import math
import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np

from mercury_engines.hooks import HIGH
from mercury_serve.bench.simulation.loop import SimulatedRequest
from mercury_serve.bench.simulation.replica import SimulatedReplica
from mercury_serve.bench.simulation.scenario import SPREAD_SECONDS, Scenario
from mercury_serve.bench.simulation.stock import StockAutoscaler, StockTuning
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.routing import Router, RoutingKey
from mercury_serve.control.scaling import Autoscaler, DemandMeter, FleetSnapshot, Load, ScalingRules

_REPORT_SECONDS = 1.0
_TIMELINE_POINTS = 180
_NO_LIMIT = 2**20

Tally = defaultdict[str, float]


@dataclass(frozen=True)
class Policy:
    """The rungs that every request allows, and whether the baseline serves them."""

    quality: str = HIGH
    min_quality: str = HIGH
    stock: StockTuning | None = None
    """Selects the baseline: no controller, power-of-two routing and Ray's own autoscaler."""


class Moment(NamedTuple):
    """One point of a timeline. `demand` is in GPUs."""

    seconds: float
    demand: float
    gpus: float
    on_time: float
    quality: float


class SimulationResult(NamedTuple):
    """The totals of one run. `on_time` and `refused` are shares of all requests."""

    on_time: float
    refused: float
    mean_quality: float
    gpu_seconds: float
    peak_gpus: int
    tokens: float
    """The tokens of the requests that were answered."""
    goodput: float
    """The requests per second that met every objective."""
    timeline: list[Moment]


class SimulatedFleet:
    """Advances in ticks: it routes the arrivals, runs the sampled replicas, and asks the autoscaler."""

    def __init__(self, scenario: Scenario, policy: Policy) -> None:
        self._scenario, self._policy = scenario, policy
        self._rng = random.Random(scenario.seed)
        self._poisson_rng = np.random.default_rng(scenario.seed)
        self._times = [arrival.seconds for arrival in scenario.trace]
        self._work_before = list(accumulate(scenario.work, initial=0.0))
        rules = ScalingRules(
            target_utilization=scenario.target_utilization,
            startup_seconds=scenario.startup_seconds,
            scale_down_seconds=scenario.scale_down_seconds,
            max_sequences=scenario.profile.max_sequences,
            quality_budget=scenario.quality_budget,
        )
        self._autoscaler = StockAutoscaler(policy.stock) if policy.stock else Autoscaler(rules)
        self._router: Router[SimulatedReplica] = Router(self._rng)
        self._unsimulated, self._turned_away = DemandMeter(), DemandMeter()
        self._ids = map(str, count())
        self._sample: list[SimulatedReplica] = []
        self._draining: list[SimulatedReplica] = []
        self._starting: list[float] = []  # When each will be ready, earliest first.
        self._running = 0
        mean_gpus = scenario.mean_gpus or self._work_before[-1] / max(1.0, scenario.seconds)
        self._resize(self._bounded(math.ceil(mean_gpus / scenario.target_utilization)), 0.0)
        ticks = math.ceil(max(1.0, scenario.seconds / _TIMELINE_POINTS) / scenario.tick)
        self._period = scenario.tick * ticks
        periods = int(scenario.seconds / self._period) + 1
        self._tallies: list[Tally] = [defaultdict(float) for _ in range(periods)]
        self._peak = self._running

    def run(self) -> SimulationResult:
        scenario, tick = self._scenario, self._scenario.tick
        now = next_report = 0.0
        while now <= scenario.seconds or any(map(len, self._sample + self._draining)):
            start, now = now, now + tick
            for request in self._arrivals(start, now):
                self._route(request, now)
            for replica in self._sample + self._draining:
                for request in replica.run(now + tick):
                    self._router.ended(replica)
                    self._record(request)
            self._draining = [replica for replica in self._draining if len(replica)]
            if start <= scenario.seconds:
                gpus = self._running + len(self._starting)
                self._count(start + tick / 2, gpu_seconds=tick * gpus)
            if now >= next_report:
                next_report = now + _REPORT_SECONDS - tick / 2
                self._scale(now)
        return self._result()

    def _arrivals(self, start: float, end: float) -> Iterator[SimulatedRequest]:
        scenario = self._scenario
        spread = SPREAD_SECONDS if scenario.mean_gpus else 0
        first, last = bisect_left(self._times, start - spread), bisect_left(self._times, end)
        share = (end - start) / spread * scenario.copies if spread else 1.0
        work = share * (self._work_before[last] - self._work_before[first])
        self._count((start + end) / 2, work=work)
        if not spread:
            yield from (self._request(row, self._times[row], 1.0) for row in range(first, last))
        elif work:
            kept = min(1.0, scenario.max_overload * self._running * (end - start) / work)
            self._count((start + end) / 2, requests=(1 - kept) * share * (last - first))
            self._unsimulated.add(end, (1 - kept) * work)
            self._turned_away.add(end, (1 - kept) * share * (last - first))
            weight = self._running / len(self._sample)
            for _ in range(self._poisson_rng.poisson(kept * share * (last - first) / weight)):
                row = self._rng.randrange(first, last)
                yield self._request(row, self._rng.uniform(start, end), weight)

    def _request(self, row: int, arrived: float, weight: float) -> SimulatedRequest:
        scenario, policy = self._scenario, self._policy
        _, prompt, answer = scenario.trace[row]
        state = DeadlineState(
            id=next(self._ids),
            arrived=arrived,
            deadline=arrived + scenario.objectives.deadline,
            first_token_by=arrived + scenario.objectives.ttft,
            tpot=scenario.objectives.tpot,
            cached_tokens=scenario.cached(prompt),
            draft_cached_tokens=scenario.cached(prompt),
            quality=policy.quality,
            min_quality=policy.min_quality,
            prompt_tokens=prompt,
            max_tokens=answer if scenario.known_lengths else _NO_LIMIT,
            has_known_length=scenario.known_lengths,
        )
        rank = arrived if policy.stock else state.rank[1]
        return SimulatedRequest(
            state, answer, weight, rank, prompt - state.cached_tokens, policy.quality
        )

    def _route(self, request: SimulatedRequest, now: float) -> None:
        _, ttft, tpot = self._scenario.objectives
        routing_key = RoutingKey(
            request.prefill_left, request.state.max_tokens, ttft=ttft, tpot=tpot
        )
        if self._policy.stock:
            replica = min(self._rng.sample(self._sample, min(2, len(self._sample))), key=len)
        else:
            replica = self._router.rank(routing_key, now)[0]
        if not replica.offer(request, now):
            self._record(request)
        elif not self._policy.stock:
            self._router.sent(replica, routing_key, now)

    def _scale(self, now: float) -> None:
        loads = []
        for replica in self._sample:
            if replica.controller:
                self._router.report(replica, replica.controller.routing_stats(), now)
                loads.append(replica.controller.load())
        if loads:  # The sample's mean stands for every running replica.
            work, refused = (
                meter.rate(now) / self._running for meter in (self._unsimulated, self._turned_away)
            )
            columns = zip(Load(work, 0, 0, refused, refused), *loads, strict=True)
            loads = [
                Load(*(extra + sum(own) / len(own) for extra, *own in columns))
            ] * self._running
        requests = sum(replica.weight() for replica in self._sample)
        started = self._running + len(self._starting)
        sighting = FleetSnapshot(now, self._running, started, loads, requests)
        target = self._bounded(self._autoscaler.decide(sighting))
        self._peak = max(self._peak, target)
        self._starting += [now + self._scenario.startup_seconds] * (target - started)
        del self._starting[max(0, target - self._running) :]
        ready = bisect_left(self._starting, now)
        del self._starting[:ready]
        self._resize(min(target, self._running + ready), now)

    def _resize(self, running: int, now: float) -> None:
        scenario, before = self._scenario, self._running / max(1, len(self._sample))
        if running < self._running:  # Replicas that leave are paid for while they drain.
            self._count(now, gpu_seconds=(self._running - running) * scenario.patience)
        size = min(running, scenario.sample_replicas) if scenario.mean_gpus else running
        self._draining += self._sample[size:]
        self._sample = self._sample[:size] + [
            SimulatedReplica(scenario, now, not self._policy.stock)
            for _ in range(size - len(self._sample))
        ]
        self._router.keep(self._sample)
        self._running = running
        if (growth := running / size / (before or math.inf)) > 1:
            for replica in self._sample:  # New replicas take their share of the waiting requests.
                replica.drop([r for r in replica.waiting if self._rng.random() > 1 / growth])
                for request in replica.waiting:
                    request.weight *= growth

    def _bounded(self, replicas: int) -> int:
        return max(self._scenario.min_replicas, min(self._scenario.max_replicas, replicas))

    def _record(self, request: SimulatedRequest) -> None:
        weight, state = request.weight, request.state
        tally = self._tally(state.arrived)
        tally["requests"] += weight
        if request.finished is not None:
            tally["answered"] += weight
            tally["on_time"] += weight if request.is_on_time else 0.0
            tally["quality"] += weight * request.quality_sum / request.generated
            tally["tokens"] += weight * request.answer_tokens

    def _count(self, seconds: float, **amounts: float) -> None:
        tally = self._tally(seconds)
        for name, amount in amounts.items():
            tally[name] += amount

    def _tally(self, seconds: float) -> Tally:
        return self._tallies[min(int(seconds / self._period), len(self._tallies) - 1)]

    def _result(self) -> SimulationResult:
        def share(tally: Tally, part: str, whole: str) -> float:
            return tally[part] / tally[whole] if tally[whole] else math.nan

        timeline = [
            Moment(
                (index + 0.5) * self._period,
                tally["work"] / self._period,
                tally["gpu_seconds"] / self._period,
                share(tally, "on_time", "requests"),
                share(tally, "quality", "answered"),
            )
            for index, tally in enumerate(self._tallies[:-1] or self._tallies)
        ]
        names = set().union(*self._tallies)
        total = defaultdict(float, {name: sum(t[name] for t in self._tallies) for name in names})
        return SimulationResult(
            share(total, "on_time", "requests"),
            1 - share(total, "answered", "requests"),
            share(total, "quality", "answered"),
            total["gpu_seconds"],
            self._peak,
            total["tokens"],
            total["on_time"] / max(1.0, self._scenario.seconds),
            timeline,
        )


def simulate(scenario: Scenario, policy: Policy) -> SimulationResult:
    return SimulatedFleet(scenario, policy).run()
