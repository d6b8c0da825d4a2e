"""`mercury simulate`: builds a scenario from a trace, and compares the scaling policies on it."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mercury_engines import MercuryError
from mercury_engines.sampling import Quality
from mercury_serve.cli import options
from mercury_serve.cli.output import progress_display, show, show_table
from mercury_serve.config import Settings
from mercury_serve.protocol.objectives import Objectives

if TYPE_CHECKING:
    from mercury_serve.bench.simulation.fleet import SimulationResult

_MAX_GPUS_FACTOR = 10
_DEADLINE_MS = 2000.0
_DEFAULTS = Settings.model_construct()  # The service's default settings.


def simulate(
    trace: Annotated[Path, Option(help="A CSV of TIMESTAMP, ContextTokens and GeneratedTokens.")],
    mean_gpus: Annotated[
        float | None,
        Option(
            min=0.01,
            max=10**5,
            help="Scale arrivals until full quality would keep this many GPUs busy.",
        ),
    ] = None,
    profile: Annotated[
        Path | None,
        Option(help="A file from `mercury eval --calibrate`. Default: stated assumptions."),
    ] = None,
    deadline_ms: Annotated[
        float | None,
        Option(min=1, help="For every request. Default: 2000, unless there is another objective."),
    ] = None,
    ttft_ms: options.Ttft = None,
    tpot_ms: options.Tpot = None,
    cached_tokens: Annotated[
        int, Option(min=0, help="The length of a prefix that all prompts share.")
    ] = 0,
    min_quality: Annotated[Quality, Option(help="The floor of policy `adaptive`.")] = "low",
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Lengths are known, as in `bench --trace`.")
    ] = False,
    min_replicas: Annotated[int, Option(min=1, help="For every policy.")] = 1,
    max_replicas: Annotated[int | None, Option(min=1, help="Default: 10 times the mean.")] = None,
    startup_seconds: Annotated[
        float, Option(min=0, help="From asking for a GPU until it serves.")
    ] = 120.0,
    scale_down_seconds: Annotated[
        float, Option(min=0, help="As in the service.")
    ] = _DEFAULTS.scale_down_seconds,
    target_utilization: Annotated[
        float, Option(min=0.01, max=1, help="As in the service.")
    ] = _DEFAULTS.target_utilization,
    quality_budget: Annotated[
        float | None, Option(min=0.001, max=0.999, help="As in the service.")
    ] = None,
    stock_budget: Annotated[
        float,
        Option(min=0.1, help="Policy `stock` may use this many times the GPU time of `adaptive`."),
    ] = 1.1,
    gpu_price: Annotated[float, Option(min=0, help="For one GPU-hour, in any currency.")] = 2.5,
    sample_replicas: Annotated[
        int, Option(min=1, help="How many replicas stand for a scaled fleet.")
    ] = 2,
    seed: Annotated[int, Option(min=0, help="Fixes the scaled arrivals.")] = 0,
    plot: options.Plot = Path("mercury-simulate.png"),
    as_json: options.Json = False,
) -> None:
    """Plan capacity: run the real controller, router and autoscaler on a trace, beside Ray's default."""
    options.require_finite(locals())
    from mercury_serve.bench.plots import plot_simulation, require_plottable
    from mercury_serve.bench.simulation import scenario as assumed
    from mercury_serve.bench.simulation.comparison import compare
    from mercury_serve.bench.traces import read_trace
    from mercury_serve.control.calibration import Calibration

    require_plottable(plot)
    ceiling = max_replicas or max(min_replicas, math.ceil(_MAX_GPUS_FACTOR * (mean_gpus or 100)))
    if min_replicas > ceiling:
        raise MercuryError("--min-replicas is above --max-replicas")
    deadline_ms = deadline_ms or (None if ttft_ms or tpot_ms else _DEADLINE_MS)
    measured = Calibration.read(profile) if profile else None
    if measured:
        cost_source = f"measured: {measured.model} on {measured.backend}"
        quality_source = f"measured: {measured.measure}"
    else:
        cost_source, quality_source = assumed.ASSUMED_SOURCE, "assumed, not measured"
    scenario = assumed.Scenario(
        trace=read_trace(trace),
        profile=measured.profile if measured else assumed.ASSUMED_PROFILE,
        mean_gpus=mean_gpus,
        objectives=Objectives.of(deadline_ms, ttft_ms, tpot_ms),
        cached_tokens=cached_tokens,
        quality_budget=quality_budget,
        min_quality=min_quality,
        known_lengths=ignore_eos,
        min_replicas=min_replicas,
        max_replicas=ceiling,
        max_queue=_DEFAULTS.max_queue,
        startup_seconds=startup_seconds,
        scale_down_seconds=scale_down_seconds,
        target_utilization=target_utilization,
        sample_replicas=sample_replicas,
        seed=seed,
    )
    with progress_display() as progress:
        runs, tuning, trials = compare(scenario, stock_budget, progress)
    plot_simulation(plot, f"{trace.name} (simulated)", runs, [run for _, run in trials])

    ladder, draft = scenario.profile.ladder, scenario.profile.draft
    rungs = {rung: (pace, ladder.quality[rung]) for rung, pace in ladder.paces.items()}
    if draft:
        rungs["instant"] = draft.ladder.paces["high"], draft.ladder.quality["high"]
    policies = {name: _figures(run, gpu_price) for name, run in runs.items()}
    result = {
        "simulated": True,
        "requests": round(len(scenario.trace) * scenario.copies),
        "seconds": round(scenario.seconds, 1),
        "mean_gpus": mean_gpus,
        "costs": cost_source,
        "tokens_per_step": {rung: round(pace.tokens, 2) for rung, (pace, _) in rungs.items()},
        "rung_quality": {rung: round(quality, 3) for rung, (_, quality) in rungs.items()},
        "rung_quality_source": quality_source,
        "deadline_ms": deadline_ms,
        "ttft_ms": ttft_ms,
        "tpot_ms": tpot_ms,
        "quality_budget": quality_budget,
        "min_quality": min_quality,
        "startup_seconds": startup_seconds,
        "replicas": {"min": min_replicas, "max": ceiling},
        "gpu_price_per_hour": gpu_price,
        "stock_tuning": asdict(tuning),
        "plot": str(plot),
        "policies": policies,
        "stock_trials": [asdict(tried) | _figures(run, gpu_price) for tried, run in trials],
    }
    show(result, as_json, json_only=("policies", "stock_trials"))
    if not as_json:
        show_table("policy", policies, list(policies["adaptive"]))


def _figures(run: "SimulationResult", gpu_price: float) -> dict[str, float | None]:
    """Returns a policy's row of the table. The cost is spread over all generated tokens, on time or not."""
    spent = run.gpu_seconds / 3600 * gpu_price
    cost = spent / run.tokens * 1e6 if run.tokens else math.nan
    figures = {
        "on_time": round(run.on_time, 4),
        "goodput": round(run.goodput, 3),
        "refused": round(run.refused, 4),
        "mean_quality": round(run.mean_quality, 4),
        "gpu_seconds": round(run.gpu_seconds, 1),
        "peak_gpus": run.peak_gpus,
        "cost_per_million_tokens": round(cost, 4),
    }
    return {name: None if math.isnan(value) else value for name, value in figures.items()}
