"""One table and one plot from the recorded turns."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.contest import Turn
from benchmarks.peers.entrants import LITE, RAY

PEERS, WITH_RAY = "peers", "ray"
Cell = dict[str, list[Turn]]
"""One workload's turns, by entrant."""


def cells(turns: Iterable[Turn], contest: str) -> dict[str, Cell]:
    found: defaultdict[str, Cell] = defaultdict(lambda: defaultdict(list))
    for turn in sorted(turns, key=lambda t: (t.answer_tokens, t.clients)):
        if turn.contest == contest:
            found[f"{turn.data}, {turn.clients}, {turn.answer_tokens}"][turn.entrant].append(turn)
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
    names = list(dict.fromkeys(turn.entrant for turn in turns if turn.contest == PEERS))
    on_ray = cells(turns, WITH_RAY)
    lines = [
        [
            "Data, clients, tokens",
            "Rounds",
            *names,
            "`--lite` / peer",
            "Ray / `--lite`",
            "First token, ms",
            "Looping",
        ]
    ]
    lines.append(["---"] * len(lines[0]))
    for name, cell in cells(turns, PEERS).items():
        peers = [turn for each in cell.values() for turn in each if turn.is_peer]
        fastest = max((each for each in cell.values() if each[0].is_peer), key=median, default=[])
        ray, ours = on_ray.get(name, {}), cell[LITE]
        waits = (f"{median(each, 'first_token_ms'):,.0f}" for each in (ours, fastest) if each)
        lines.append(
            [
                name,
                str(len(ours)),
                *(_rate(cell.get(entrant, []), fastest) for entrant in names),
                _spread(ratios(ours, peers)),
                _spread(ratios(ray.get(RAY, []), ray.get(LITE, []))),
                " / ".join(waits),
                f"{statistics.mean(turn.looping or 0 for turn in ours):.0%}",
            ]
        )
    most = {
        name: max((t.megabytes or 0 for t in turns if t.entrant == name), default=0)
        for name in (*names, RAY)
    }
    sizes = [f"{size:,.0f}" if size else "" for size in most.values()]
    lines.append(["Most memory, MB", "", *sizes[:-1], "", sizes[-1], "", ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(turns: Sequence[Turn], path: Path) -> None:
    """A panel for each length of answer. Each bar is a median, and its line spans the rounds."""
    lengths = sorted({turn.answer_tokens for turn in turns if turn.contest == PEERS})
    figure = Figure((10, 3.6 * max(len(lengths), 1)), layout="constrained")
    for place, length in enumerate(lengths, 1):
        axes = figure.add_subplot(len(lengths), 1, place)
        _draw_bars(axes, cells((turn for turn in turns if turn.answer_tokens == length), PEERS))
        axes.set_title(f"Answers of up to {length} tokens", loc="left")
        if place == 1:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def _draw_bars(axes: Axes, workloads: dict[str, Cell]) -> None:
    series = {
        "Mercury Serve": lambda each: each[0].entrant == LITE,
        "The same without drafting": lambda each: "autoregressive" in each[0].entrant,
        "llama.cpp, the fastest form": lambda each: each[0].is_peer,
    }
    for index, (label, belongs) in enumerate(series.items()):
        for place, cell in enumerate(workloads.values()):
            best = max(filter(belongs, cell.values()), key=median, default=[])
            if rates := [turn.tokens_per_second for turn in best if turn.tokens_per_second]:
                middle, colour = median(best), ("#1f5fbf", "#9dbbe8", "#8a8a8a")[index]
                reach = [[middle - min(rates)], [max(rates) - middle]]
                bars = axes.bar(place + 0.28 * (index - 1), middle, 0.28, yerr=reach, color=colour)
                bars.set_label(None if place else label)
    labels = ("{}\n{} at once".format(*name.split(", ")) for name in workloads)
    axes.set_xticks(range(len(workloads)), list(labels))
    axes.set_ylabel("Output tokens a second, prefill included")
    axes.spines[["top", "right"]].set_visible(False)


def _rate(turns: Sequence[Turn], finished: Sequence[Turn]) -> str:
    """One that was stopped is bounded by the tokens that the peer who finished wrote in that round."""
    if not turns or median(turns):
        return f"{median(turns):.0f}" if turns else ""
    tokens = (finished[0].tokens_per_second or 0) * finished[0].seconds
    return f"under {math.ceil(tokens / turns[0].seconds)}"


def _spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    reach = f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else ""
    return f"**{statistics.median(values):.2f}**{reach}"
