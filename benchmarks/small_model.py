"""Measures mercury-small for docs/benchmarks/README.md. Run it with nothing else on the machine.

python -m benchmarks.small_model {store,replicas,passes} support.jsonl
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.contest import ask, in_mixed_order
from benchmarks.peers.entrants import LITE, Entrant
from benchmarks.peers.limits import measure_limits
from benchmarks.servers import Server, held_bytes, serving
from mercury_engines.backends.base import Span
from mercury_engines.machine import usable_cores
from mercury_engines.models.sources.source import DEFAULT_MODEL, SMALL_MODEL
from mercury_serve.config import Settings
from mercury_serve.replica.loading import load_engine
from mercury_serve.text.datasets import PromptRow, read_rows
from mercury_serve.text.model_text import ModelText

Report = dict[str, Any]
_ROUNDS, _PAST_QUESTIONS, _NEW_QUESTIONS = 3, 200, 6
_WIDTHS = (1, 4, 8, 256)


def rate(server: Server, rows: Sequence[PromptRow], clients: int, tenant: str) -> float:
    """Returns the tokens a second of 64-token answers. The tenant's system prompt is cached first."""
    entrant = Entrant(LITE, [], fields={"cache_salt": tenant})
    asyncio.run(ask(entrant, server, [rows[0].rephrased("Hello")], clients, 4))
    started = time.perf_counter()
    timings = asyncio.run(ask(entrant, server, rows, clients, 64))
    return sum(timing.tokens for timing in timings) / (time.perf_counter() - started)


def store(rows: Sequence[PromptRow]) -> Report:
    """Asks new questions as a tenant with past answers, and then the same ones as a tenant with none."""
    rates = defaultdict(list)
    with serving(SMALL_MODEL, "--lite") as server:
        rate(server, rows[:_PAST_QUESTIONS], 32, "old")
        for number in range(_ROUNDS):
            fresh = rows[_PAST_QUESTIONS + _NEW_QUESTIONS * number :][:_NEW_QUESTIONS]
            for name, tenant in (("with past answers", "old"), ("another tenant", f"new {number}")):
                rates[name].append(round(rate(server, fresh, 1, tenant), 1))
    ratios = [round(old / new, 2) for old, new in zip(*rates.values(), strict=True)]
    return {**rates, "ratios": ratios}


def replicas(rows: Sequence[PromptRow]) -> Report:
    """Returns the megabytes that one server holds after eight answers at once, and a second's own."""
    report = {}
    for model in (DEFAULT_MODEL, SMALL_MODEL):
        with serving(model, "--lite") as first:
            rate(first, rows[:8], 8, "a")
            alone = held_bytes(first.process)
            with serving(model, "--lite") as second:
                rate(second, rows[:8], 8, "a")
                added = second.process.memory_full_info().uss
        report[model] = {"first": round(alone / 1e6), "second": round(added / 1e6)}
    return report


def passes(rows: Sequence[PromptRow]) -> Report:
    """Times the decoder on spans of several lengths, and compares prefill with the arithmetic limit."""
    with tempfile.TemporaryDirectory() as folder:
        limits = measure_limits(usable_cores(), Path(folder))
    assert limits is not None
    report: Report = dict(limits.described())
    for model, precision in ((DEFAULT_MODEL, "int8"), (SMALL_MODEL, "int8"), (SMALL_MODEL, "int4")):
        settings = Settings(model=model, precision=precision, method="autoregressive")
        text = ModelText.load(settings)
        engine, tokens = load_engine(settings, text), rows[0].token_ids(text.tokenizer)
        seconds = defaultdict(list)
        for width in _WIDTHS * 5:
            started = time.perf_counter()
            engine.loop.backend.forward([Span.causal((tokens * width)[:width], [], 0)])
            seconds[width].append(time.perf_counter() - started)
        medians = {width: statistics.median(each) for width, each in seconds.items()}
        products = _WIDTHS[-1] * engine.model.count("layers.") / medians[_WIDTHS[-1]]
        report[f"{model}, {precision}"] = {
            "ms by positions": {width: round(1000 * each, 1) for width, each in medians.items()},
            "prefill's share of the limit": round(products / limits.products_per_second, 2),
        }
    return report


def main() -> None:
    parts = {part.__name__: part for part in (store, replicas, passes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    print(json.dumps(parts[options.part](in_mixed_order(read_rows(options.file))), indent=2))


if __name__ == "__main__":
    main()
