"""Runs every policy over one scenario, beside a baseline of stock Ray Serve that is tuned for it."""

import math
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from dataclasses import replace
from typing import Any

from mercury_engines.machine import usable_cores
from mercury_engines.progress import Progress
from mercury_serve.bench.simulation.fleet import Policy, SimulationResult, simulate
from mercury_serve.bench.simulation.scenario import Scenario
from mercury_serve.bench.simulation.stock import StockTuning

_NEAR_ENOUGH = 1.1  # The search for a baseline ends within this factor below its budget.
# Ray's default damping, and three more cautious ones. Each gets its own search for a request target.
_DAMPINGS = (
    StockTuning(0, downscale_delay_s=600),
    StockTuning(0, downscale_delay_s=600, downscaling_factor=0.1),
    StockTuning(0, downscale_delay_s=600, downscaling_factor=0.1, upscaling_factor=0.2),
    StockTuning(0, downscale_delay_s=120, downscaling_factor=0.05, upscaling_factor=0.2),
)
_HALVINGS = 7

Trials = list[tuple[StockTuning, SimulationResult]]


def compare(
    scenario: Scenario, stock_budget: float, progress: Progress
) -> tuple[dict[str, SimulationResult], StockTuning, Trials]:
    """Returns each policy's result, the baseline's best tuning, and every tuning that was tried.

    The baseline may use `stock_budget` times the GPU time of `adaptive`.
    """
    policies = {"adaptive": Policy(min_quality=scenario.min_quality)}
    policies |= {f"fixed-{rung}": Policy(rung, rung) for rung in scenario.profile.rungs}
    total = len(policies) + len(_DAMPINGS)
    progress("Simulating", 0, total)
    with ProcessPoolExecutor(min(usable_cores(), total)) as pool:
        runs = {name: pool.submit(simulate, scenario, policy) for name, policy in policies.items()}
        allowed = stock_budget * runs["adaptive"].result().gpu_seconds
        searches = [pool.submit(_search, scenario, allowed, damping) for damping in _DAMPINGS]
        futures: list[Future[Any]] = [*runs.values(), *searches]
        for done, _ in enumerate(as_completed(futures), 1):
            progress("Simulating", done, total)
    outcomes = {name: run.result() for name, run in runs.items()}
    trials = [trial for found in searches for trial in found.result()]
    cheapest = min(result.gpu_seconds for _, result in trials)
    budget = max(allowed, cheapest)
    affordable = (trial for trial in trials if trial[1].gpu_seconds <= budget)
    tuning, best = max(affordable, key=lambda trial: trial[1].on_time)
    return {"adaptive": outcomes["adaptive"], "stock": best} | outcomes, tuning, trials


def _search(scenario: Scenario, gpu_seconds: float, damping: StockTuning) -> Trials:
    """Bisects for the request target at which the baseline spends a little less than `gpu_seconds`."""
    low, high = 0.5, float(scenario.profile.max_sequences + scenario.max_queue)
    trials: Trials = []
    for _ in range(_HALVINGS):
        target = round(math.sqrt(low * high), 2)
        tuning = replace(damping, target_ongoing_requests=target)
        trials.append((tuning, result := simulate(scenario, Policy(stock=tuning))))
        if gpu_seconds / _NEAR_ENOUGH <= result.gpu_seconds <= gpu_seconds:
            break
        low, high = (target, high) if result.gpu_seconds > gpu_seconds else (low, target)
    return trials
