"""Live deadline trials over HTTP, for docs/benchmarks/deadlines.md. Each starts and stops its own server.

python -m benchmarks.deadlines tight support.jsonl mixed.jsonl
python -m benchmarks.deadlines burst
python -m benchmarks.deadlines decide
"""

import argparse
import csv
import json
import statistics
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mercury_engines.hooks import SequenceView
from mercury_serve.bench.load import arrival_times
from mercury_serve.bench.scores import agreement
from mercury_serve.bench.simulation.scenario import ASSUMED_PROFILE
from mercury_serve.control.controller import Controller
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.text.datasets import read_rows
from tests.support.servers import Endpoint, loopback_only, mercury_serve, run_mercury

BLOCK_MODEL = {
    "architectures": ["A2DQwen3LMHeadModel"],
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
    "max_position_embeddings": 512,
    "mask_token_id": 4095,
}
PROMPT_TOKENS, ANSWER_TOKENS = 32, 64
BURST_SECONDS = 40


def tight(server: Endpoint, path: Path, rows: int, max_tokens: int) -> None:
    """Each prompt is timed alone at `high`, and then given 85% and 300% of that."""
    counts: Counter[str] = Counter()
    steps: Counter[str] = Counter()
    kept, examples = [], []
    for row in read_rows(path)[::7][:rows]:
        ask = {
            "messages": [m.model_dump(exclude_unset=True) for m in row.messages],
            "temperature": 0,
        }
        server.chat(**ask, max_tokens=1)  # So that every timed run finds the prompt cached.
        ask |= {"max_tokens": max_tokens, "min_quality": "instant"}
        started = time.perf_counter()
        full = server.chat(**ask).json()["choices"][0]["message"]["content"]
        milliseconds = 1000 * (time.perf_counter() - started)
        hurried, relaxed = (
            server.chat(**ask, deadline_ms=k * milliseconds).json() for k in (0.85, 3)
        )
        counts["requests"] += 1
        counts["left high at 300%"] += list(relaxed["denoising"]["steps_by_quality"]) != ["high"]
        if "error" not in hurried:
            text = hurried["choices"][0]["message"]["content"]
            counts["on time at 85%"] += hurried["denoising"]["deadline_met"]
            steps += hurried["denoising"]["steps_by_quality"]
            kept.append(agreement(text, full))
            examples.append((full, text))
    print(
        path.name, dict(counts), dict(steps), f"agreement {statistics.mean(kept):.2f}", flush=True
    )
    print(*(f"  high: {full!r}\n  85%:  {text!r}" for full, text in examples[:2]), sep="\n")


def burst(folder: Path, flags: list[str]) -> None:
    """Poisson arrivals at twice the capacity. The simulator sees only `eval`'s file and the trace."""
    (folder / "config.json").write_text(json.dumps(BLOCK_MODEL))
    model = ["--load-format", "dummy", "--method", "block"]
    profile = folder / "p.json"
    trace = folder / "t.csv"
    plot, same = ["--plot", folder / "plot.png"], ["--max-tokens", ANSWER_TOKENS, "--ignore-eos"]
    one_core = {"MERCURY_THREADS": "1"}  # The gateway and the client have the other.
    stored = ["--calibrate", "--calibration", profile, "--limit", 24, "--concurrency", 8]
    _json_of("eval", folder, *model, *same, *stored, *plot, **one_core)
    with mercury_serve(folder, *model, *flags, "--calibration", str(profile), **one_core) as (
        server,
        _,
    ):

        def replay(times: list[float], *more: object) -> Any:
            with trace.open("w", newline="") as file:
                rows = [(seconds, PROMPT_TOKENS, ANSWER_TOKENS) for seconds in times]
                csv.writer(file).writerows([("Seconds", "ContextTokens", "GeneratedTokens"), *rows])
            return _json_of("bench", server.url, "--trace", trace, *more)

        alone = replay([0.0])["whole_answer_ms"]["p50"]
        capacity = replay([0.0] * 32)["requests_per_second"]
        count = round(2 * capacity * BURST_SECONDS)
        times = arrival_times(count, 2 * capacity, 0)
        deadline = ["--deadline-ms", round(5 * alone)]
        print(
            f"capacity {capacity} a second, {alone} ms alone, {count} requests",
            *deadline,
            flush=True,
        )
        live = {
            "adaptive": replay(times, *deadline, "--min-quality", "instant"),
            "fixed-high": replay(times, *deadline, "--min-quality", "high"),
            "stock": replay(times, *deadline, "--no-send-deadline"),
        }
    fleet = ["--max-replicas", 1, "--min-quality", "instant", "--ignore-eos", "--profile", profile]
    predicted = _json_of("simulate", "--trace", trace, *deadline, *fleet, *plot)["policies"]
    for policy, report in live.items():
        print(
            policy,
            report["deadlines"],
            report["steps_by_quality"],
            "simulated",
            predicted[policy]["on_time"],
        )


def decide() -> None:
    controller = Controller(ASSUMED_PROFILE, lambda: 1.0)
    views = [SequenceView(str(index), 500, 20, 3) for index in range(256)]
    for index in range(256):
        state = DeadlineState(
            id=str(index), arrived=0, min_quality="instant", prompt_tokens=500, max_tokens=400
        )
        controller.admit(state)
        state.deadline = 1.5 + index / 20
    times = []
    for _ in range(2000):
        started = time.perf_counter()
        decisions = controller.decide(views)
        times.append(1000 * (time.perf_counter() - started))
    cuts = statistics.quantiles(times, n=100)
    print(
        f"median {cuts[49]:.2f} ms, 99th percentile {cuts[98]:.2f} ms",
        Counter(d.rung for d in decisions),
    )


def _json_of(*arguments: object, **variables: str) -> Any:
    result = run_mercury(*arguments, "--json", **variables)
    if not result.stdout:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tight", "burst", "decide"])
    parser.add_argument("data", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--lite", action="store_true")
    given = parser.parse_args()
    flags = ["--lite"] * given.lite
    with loopback_only(), TemporaryDirectory() as folder:
        if given.part == "decide":
            decide()
        elif given.part == "burst":
            burst(Path(folder), flags)
        else:
            with mercury_serve("mercury-mini", *flags) as (server, _):
                for path in given.data:
                    tight(server, path, given.rows, given.max_tokens)


if __name__ == "__main__":
    main()
