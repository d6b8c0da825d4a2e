"""`mercury simulate`"""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mercury_engines import MercuryError
from mercury_engines.sampling import Quality
from mercury_serve.cli import options
from mercury_serve.cli.output import progress_display, show, show_table
from mercury_serve.config import Settings

if TYPE_CHECKING:
    from mercury_serve.bench.simulation.fleet import SimulationResult

_MOST_GPUS_FACTOR = 10
_SERVICE = Settings.model_construct()  # The defaults.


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
    deadline_ms: Annotated[float, Option(min=1, help="For every request.")] = 2000.0,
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
    ] = _SERVICE.scale_down_seconds,
    target_utilization: Annotated[
        float, Option(min=0.01, max=1, help="As in the service.")
    ] = _SERVICE.target_utilization,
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
    most = max_replicas or max(min_replicas, math.ceil(_MOST_GPUS_FACTOR * (mean_gpus or 100)))
    if min_replicas > most:
        raise MercuryError("--min-replicas is above --max-replicas")
    measured = Calibration.read(profile) if profile else None
    scenario = assumed.Scenario(
        trace=read_trace(trace),
        profile=measured.profile if measured else assumed.ASSUMED_PROFILE,
        quality={n: r.quality for n, r in measured.rungs.items()}
        if measured
        else assumed.ASSUMED_QUALITY,
        mean_gpus=mean_gpus,
        deadline_seconds=deadline_ms / 1000,
        min_quality=min_quality,
        known_lengths=ignore_eos,
        min_replicas=min_replicas,
        max_replicas=most,
        max_queue=_SERVICE.max_queue,
        startup_seconds=startup_seconds,
        scale_down_seconds=scale_down_seconds,
        target_utilization=target_utilization,
        sample_replicas=sample_replicas,
        seed=seed,
    )
    with progress_display() as progress:
        outcomes, tuning, trials = compare(scenario, progress)
    plot_simulation(
        plot, f"{trace.name} (simulated)", {n: outcomes[n] for n in ("adaptive", "stock")}
    )

    policies = {name: _figures(outcome, gpu_price) for name, outcome in outcomes.items()}
    result: dict[str, Any] = {
        "simulated": True,
        "requests": round(len(scenario.trace) * scenario.copies),
        "seconds": round(scenario.seconds, 1),
        "mean_gpus": mean_gpus,
        "costs": f"measured: {measured.model} on {measured.backend}"
        if measured
        else assumed.ASSUMED_SOURCE,
        "tokens_per_step": {
            n: round(p.tokens, 2) for n, p in scenario.profile.ladder.paces.items()
        },
        "rung_quality": {n: round(scenario.quality[n], 3) for n in scenario.profile.ladder.paces},
        "rung_quality_source": f"measured: {measured.measure}"
        if measured
        else "assumed, not measured",
        "deadline_ms": deadline_ms,
        "min_quality": min_quality,
        "startup_seconds": startup_seconds,
        "replicas": {"min": min_replicas, "max": most},
        "gpu_price_per_hour": gpu_price,
        "stock_tuning": asdict(tuning),
        "plot": str(plot),
    }
    if as_json:
        result |= {
            "policies": policies,
            "stock_trials": [asdict(t) | _figures(o, gpu_price) for t, o in trials],
        }
    show(result, as_json)
    if not as_json:
        show_table("policy", policies, list(policies["adaptive"]))


def _figures(outcome: "SimulationResult", gpu_price: float) -> dict[str, float | None]:
    """Cost is of the tokens that were generated, on time or not."""
    cost = (
        outcome.gpu_seconds / 3600 * gpu_price / outcome.tokens * 1e6
        if outcome.tokens
        else math.nan
    )
    figures = {
        "on_time": round(outcome.on_time, 4),
        "refused": round(outcome.refused, 4),
        "mean_quality": round(outcome.mean_quality, 4),
        "gpu_seconds": round(outcome.gpu_seconds, 1),
        "peak_gpus": outcome.peak_gpus,
        "cost_per_million_tokens": round(cost, 4),
    }
    return {name: None if math.isnan(value) else value for name, value in figures.items()}
