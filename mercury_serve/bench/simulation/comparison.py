"""Runs every policy over one scenario, with the baseline tuned to it."""

import math
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from mercury_engines.machine import usable_cores
from mercury_engines.progress import Progress
from mercury_serve.bench.simulation.fleet import Policy, SimulationResult, simulate
from mercury_serve.bench.simulation.scenario import Scenario
from mercury_serve.bench.simulation.stock import StockTuning

STOCK_BUDGET = 1.1
"""The baseline may use this many times the GPU time of `adaptive`."""
# Ray's own damping, and three more cautious ones. The request target is searched for under each.
_DAMPINGS = (
    StockTuning(0, downscale_delay_s=600),
    StockTuning(0, downscale_delay_s=600, downscaling_factor=0.1),
    StockTuning(0, downscale_delay_s=600, downscaling_factor=0.1, upscaling_factor=0.2),
    StockTuning(0, downscale_delay_s=120, downscaling_factor=0.05, upscaling_factor=0.2),
)
_HALVINGS = 7

Trials = list[tuple[StockTuning, SimulationResult]]


class Comparison(NamedTuple):
    outcomes: dict[str, SimulationResult]
    stock: StockTuning
    stock_trials: Trials


def compare(scenario: Scenario, progress: Progress) -> Comparison:
    policies = {"adaptive": Policy(min_quality=scenario.min_quality)}
    policies |= {f"fixed-{rung}": Policy(rung, rung) for rung in scenario.profile.ladder.paces}
    total = len(policies) + len(_DAMPINGS)
    progress("Simulating", 0, total)
    with ProcessPoolExecutor(min(usable_cores(), total)) as pool:
        runs = {name: pool.submit(simulate, scenario, policy) for name, policy in policies.items()}
        search = partial(_search, scenario, runs["adaptive"].result().gpu_seconds)
        searches = [pool.submit(search, damping) for damping in _DAMPINGS]
        futures: list[Future[Any]] = [*runs.values(), *searches]
        for done, _ in enumerate(as_completed(futures), 1):
            progress("Simulating", done, total)
    outcomes = {name: run.result() for name, run in runs.items()}
    trials = [trial for found in searches for trial in found.result()]
    budget = max(
        STOCK_BUDGET * outcomes["adaptive"].gpu_seconds, min(o.gpu_seconds for _, o in trials)
    )
    tuning, best = max(
        ((t, o) for t, o in trials if o.gpu_seconds <= budget), key=lambda trial: trial[1].on_time
    )
    return Comparison({"adaptive": outcomes["adaptive"], "stock": best} | outcomes, tuning, trials)


def _search(scenario: Scenario, gpu_seconds: float, damping: StockTuning) -> Trials:
    """Bisects for the request target at which the baseline spends a little more than `gpu_seconds`."""
    low, high = 0.5, float(scenario.profile.max_sequences + scenario.max_queue)
    trials: Trials = []
    for _ in range(_HALVINGS):
        tuning = replace(damping, target_ongoing_requests=round(math.sqrt(low * high), 2))
        trials.append((tuning, outcome := simulate(scenario, Policy(stock=tuning))))
        if gpu_seconds <= outcome.gpu_seconds <= STOCK_BUDGET * gpu_seconds:
            break
        too_dear = outcome.gpu_seconds > gpu_seconds
        low, high = (
            (tuning.target_ongoing_requests, high)
            if too_dear
            else (low, tuning.target_ongoing_requests)
        )
    return trials
