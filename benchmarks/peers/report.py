"""One table and one plot from the recorded turns."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.contest import Turn
from benchmarks.peers.entrants import LITE, LLAMA_CPP, OPENVINO, PLAIN, RAY

PEERS, WITH_RAY = "peers", "ray"
Cell = dict[str, list[Turn]]
"""One workload's turns, by entrant."""


def cells(turns: Iterable[Turn], contest: str) -> dict[str, Cell]:
    found: defaultdict[str, Cell] = defaultdict(lambda: defaultdict(list))
    for turn in sorted(turns, key=lambda t: (t.weights, t.clients)):
        if turn.contest == contest:
            found[f"{turn.weights}, {turn.data}, {turn.clients}"][turn.entrant].append(turn)
    return dict(found)


def median(turns: Iterable[Turn], field: str = "tokens_per_second") -> float:
    """0 where no turn was finished."""
    values = [getattr(turn, field) for turn in turns if turn.tokens_per_second is not None]
    return statistics.median(values) if values else 0.0


def ratios(ours: Sequence[Turn], others: Sequence[Turn]) -> list[float]:
    """Round by round, against the fastest of the others in that round."""
    best: defaultdict[int, float] = defaultdict(float)
    for turn in others:
        best[turn.round] = max(best[turn.round], turn.tokens_per_second or 0)
    return [(t.tokens_per_second or 0) / best[t.round] for t in ours if best[t.round]]


def table(turns: Sequence[Turn]) -> str:
    """Gives each peer's fastest form, by name, and leaves out the columns that have nothing in them."""
    on_ray, rows = cells(turns, WITH_RAY), []
    for name, cell in cells(turns, PEERS).items():
        ours, plain, ray = cell[LITE], cell.get(PLAIN, []), on_ray.get(name, {})
        peers = [turn for each in cell.values() for turn in each if turn.is_peer]
        fastest = _fastest(cell, (LLAMA_CPP, OPENVINO))
        is_same = all(a.text_checksum == b.text_checksum for a, b in zip(ours, plain, strict=False))
        waits = (f"{median(each, 'first_token_ms'):,.0f}" for each in (ours, fastest) if each)
        sizes = (f"{median(each, 'megabytes'):,.0f}" for each in (ours, fastest) if each)
        rows.append(
            {
                "Model, bits, data, clients": name,
                "Mercury": _rate(ours, []),
                "Without drafts": _rate(plain, []),
                "llama.cpp": _rate(_fastest(cell, LLAMA_CPP), fastest),
                "OpenVINO": _rate(_fastest(cell, OPENVINO), fastest),
                "Gain from drafts": _spread(ratios(ours, plain)),
                "Gain over the fastest peer": _spread(ratios(ours, peers)),
                "Ray / `--lite`": _spread(ratios(ray.get(RAY, []), ray.get(LITE, []))),
                "Same text": ("yes" if is_same else "no") if plain else "",
                "TTFT, ms": " / ".join(waits),
                "Memory, MB": " / ".join(sizes),
            }
        )
    columns = [key for row in rows[:1] for key in row if any(each[key] for each in rows)]
    lines = [columns, ["---"] * len(columns), *([row[key] for key in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(turns: Sequence[Turn], path: Path) -> None:
    """A panel for each model and precision. Each bar is a median, and its line spans the rounds."""
    panels = sorted({turn.weights for turn in turns if turn.contest == PEERS})
    figure = Figure((10, 2.8 * max(len(panels), 1)), layout="constrained")
    for place, weights in enumerate(panels, 1):
        axes = figure.add_subplot(len(panels), 1, place)
        _draw_bars(axes, cells((turn for turn in turns if turn.weights == weights), PEERS))
        axes.set_title(f"{weights} bits", loc="left")
        if place == 1:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def _fastest(cell: Cell, prefixes: str | tuple[str, ...]) -> list[Turn]:
    forms = (each for name, each in cell.items() if name.startswith(prefixes))
    return max(forms, key=median, default=[])


def _draw_bars(axes: Axes, workloads: dict[str, Cell]) -> None:
    series = {
        "Mercury Serve": (LITE, "#1f5fbf"),
        "The same without drafts": (PLAIN, "#9dbbe8"),
        "llama.cpp, the fastest form": (LLAMA_CPP, "#6a6a6a"),
        "OpenVINO GenAI, the fastest form": (OPENVINO, "#b8b8b8"),
    }
    for index, (label, (prefix, colour)) in enumerate(series.items()):
        for place, cell in enumerate(workloads.values()):
            best = _fastest(cell, prefix)
            if rates := [turn.tokens_per_second for turn in best if turn.tokens_per_second]:
                middle = median(best)
                reach = [[middle - min(rates)], [max(rates) - middle]]
                bars = axes.bar(place + 0.2 * (index - 1.5), middle, 0.2, yerr=reach, color=colour)
                bars.set_label(None if place else label)
    labels = ("{}\n{} at once".format(*name.split(", ")[-2:]) for name in workloads)
    axes.set_xticks(range(len(workloads)), list(labels))
    axes.set_ylabel("Output tokens a second")
    axes.spines[["top", "right"]].set_visible(False)


def _rate(turns: Sequence[Turn], finished: Sequence[Turn]) -> str:
    """One that was stopped is bounded by the tokens that the peer who finished wrote in that round."""
    if not turns or median(turns):
        form = turns[0].entrant.partition(", ")[2] if turns else ""
        return f"{median(turns):.1f}{form and f' ({form})'}" if turns else ""
    tokens = (finished[0].tokens_per_second or 0) * finished[0].seconds
    return f"under {math.ceil(tokens / turns[0].seconds)}"


def _spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    reach = f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else ""
    return f"**{statistics.median(values):.2f}**{reach}"
