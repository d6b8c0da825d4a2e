"""The plots of `mercury eval`, `mercury optimize` and `mercury simulate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mercury_engines import MercuryError
from mercury_engines.files import replacing, require_writable
from mercury_serve.bench.simulation.fleet import SimulationResult

_FORMATS = (".png", ".svg", ".pdf")


def require_plottable(path: Path) -> None:
    """Checks the plot's path. Call it before the work, so that a typo cannot waste a long run."""
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        endings = " or ".join(_FORMATS)
        raise MercuryError(f"the plot must be a file that ends in {endings}, not {path}")
    require_writable(path.parent, "choose another --plot")


def plot_ladder(path: Path, title: str, score: str, rungs: Mapping[str, Mapping[str, Any]]) -> None:
    figure = Figure((6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for rung, figures in rungs.items():
        x, y = figures["tokens_per_second"], figures["score"]
        x_error, y_error = (
            [[max(0, e["value"] - e["low"])], [max(0, e["high"] - e["value"])]] for e in (x, y)
        )
        label = f"{rung} (saves nothing)" if figures["kept"] is False else rung
        axes.errorbar(x["value"], y["value"], y_error, x_error, "o", capsize=3, label=label)
    axes.set(xlabel="Tokens a second", ylabel=f"{score}, with 95% intervals", xlim=0, ylim=0)
    axes.set_title(title, parse_math=False)
    axes.legend()
    _save(figure, path)


def plot_precisions(path: Path, report: Mapping[str, Any]) -> None:
    figure = Figure((9, 4.2), layout="constrained")
    axes, layers = figure.subplots(), report["layers"]
    for colour, precision in enumerate(("int4", "int8", "fp8", "bf16")):
        points = {
            at: max(1e-9, *layer["sensitivity"].values())
            for at, layer in enumerate(layers.values())
            if layer["precision"] == precision
        }
        if points:
            axes.bar(list(points), list(points.values()), color=f"C{colour}", label=precision)
    marked = dict(list(enumerate(layers))[:: max(1, len(layers) // 8)])
    axes.set_xticks(list(marked), [name.removeprefix("layers.") for name in marked.values()])
    ylabel = "Estimated KL divergence at its lowest precision"
    axes.set(xlabel="Layer", ylabel=ylabel, yscale="log")
    title = "{bits_per_weight:.2f} bits a weight, perplexity {perplexity_ratio:.3f} times fp32's"
    axes.set_title(title.format_map(report))
    axes.legend(title="Chosen")
    _save(figure, path)


def plot_simulation(
    path: Path,
    title: str,
    policies: Mapping[str, SimulationResult],
    stock_trials: Sequence[SimulationResult],
) -> None:
    """Plots timelines of `adaptive` and `stock`, and each policy's late requests against its GPU time."""
    figure = Figure((13, 7.5), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=(3, 2))
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _plot_costs(right.subplots(), policies, stock_trials)
    gpus, on_time, quality = left.subplots(3, sharex=True)
    results = {name: policies[name] for name in ("adaptive", "stock")}
    first = next(iter(results.values())).timeline
    minutes = [moment.seconds / 60 for moment in first]
    demand = [moment.demand for moment in first]
    gpus.fill_between(minutes, demand, color="0.85", label="demand at full quality")
    for name, result in results.items():
        for axes, field in ((gpus, "gpus"), (on_time, "on_time"), (quality, "quality")):
            axes.plot(minutes, [getattr(moment, field) for moment in result.timeline], label=name)
    gpus.set(ylabel="GPUs", ylim=0)
    gpus.set_title(title, parse_math=False)
    gpus.legend()
    on_time.set(ylabel="Share on time", ylim=(0, 1.05))
    quality.set(ylabel="Mean quality", xlabel="Minutes", ylim=(0, 1.05))
    _save(figure, path)


def _plot_costs(
    axes: Axes, policies: Mapping[str, SimulationResult], stock_trials: Sequence[SimulationResult]
) -> None:
    def point(result: SimulationResult) -> tuple[float, float]:
        return result.gpu_seconds / 3600, 100 * (1 - result.on_time)

    axes.plot(
        *zip(*map(point, stock_trials), strict=True), ".", color="0.7", label="stock, other tunings"
    )
    for name, result in policies.items():
        axes.plot(*point(result), "o", label=f"{name}, quality {result.mean_quality:.2f}")
    axes.set(xlabel="GPU-hours", ylabel="Late or refused requests, %", xlim=0, ylim=0)
    axes.legend()


def _save(figure: Figure, path: Path) -> None:
    try:
        with replacing(path) as scratch:
            figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=120)
    except OSError as error:
        raise MercuryError(f"cannot write to {path}: {error.strerror}") from error
