"""Measures docs/benchmarks/deadlines.md. It starts its own servers, and gives them any further flags.

python -m benchmarks.deadlines burst support.jsonl --calibration small.json
python -m benchmarks.deadlines steps support.jsonl [--no-token-editing]
python -m benchmarks.deadlines decide
"""

import argparse
import csv
import json
import statistics
import time
import timeit
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.hooks import SequenceView
from mercury_engines.models.sources.source import DIFFUSION_MODEL, SMALL_MODEL
from mercury_serve.bench.load import arrival_times
from mercury_serve.bench.simulation.scenario import ASSUMED_PROFILE
from mercury_serve.config import Settings
from mercury_serve.control.controller import Controller
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.model_text import ModelText
from tests.support.servers import Endpoint, loopback_only, mercury_serve, run_mercury

ANSWER_TOKENS, BURST_SECONDS, OVERLOAD, PATIENCE = 64, 90, 3, 6
_FULL_BATCH, _ALONE = 24, 4  # The requests that measure the capacity, and an answer's time alone.
_LONE_SHARE, _LONE_TRIES = 0.85, 100
_STEPS_OVERLOAD, _STEPS_PATIENCE, _STEPS_SECONDS = 1.6, 12, 30


def burst(path: Path, calibration: Path, folder: Path, flags: list[str]) -> None:
    """Each policy gets a new server and the same prompts. The simulator sees the calibration and the trace."""
    lines, found = path.read_text().splitlines(), dict[str, Any]()
    for policy, floor in (("adaptive", "instant"), ("fixed-high", "high")):
        with mercury_serve(SMALL_MODEL, *flags, "--calibration", str(calibration)) as (server, _):
            send = partial(_bench, server, folder, iter(lines))
            send(1, "--quality", floor)
            capacity = send(_FULL_BATCH, "--concurrency", _FULL_BATCH)["requests_per_second"]
            alone = send(_ALONE)["whole_answer_ms"]["p50"]
            # The first server's figures set the load for both.
            rate = found.setdefault("rate", OVERLOAD * capacity)
            deadline = ["--deadline-ms", found.setdefault("deadline", round(PATIENCE * alone))]
            # A fast machine runs out of fresh prompts, so its burst is shorter.
            count = min(round(rate * BURST_SECONDS), len(lines) - 1 - _FULL_BATCH - 2 * _ALONE)
            asked = [*deadline, "--min-quality", floor]
            during, after = send(count, "--rate", rate, *asked), send(_ALONE, *asked)
        print(f"{policy}: capacity {capacity} a second, {alone} ms alone, {count} requests")
        print(
            during["deadlines"],
            during["tokens_by_quality"],
            "then",
            after["tokens_by_quality"],
            flush=True,
        )

    tokenizer = ModelText.load(Settings(model=SMALL_MODEL)).tokenizer
    prompts = [
        row.token_ids(tokenizer) for row in read_rows(path)[1 + _FULL_BATCH + _ALONE :][:count]
    ]
    shared = next(
        at for at, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1
    )
    with (folder / "t.csv").open("w", newline="") as file:
        rows = zip(arrival_times(count, rate, 0), map(len, prompts), repeat(ANSWER_TOKENS))
        csv.writer(file).writerows([("Seconds", "ContextTokens", "GeneratedTokens"), *rows])
    fleet = [
        "--max-replicas",
        1,
        "--min-quality",
        "instant",
        "--ignore-eos",
        "--profile",
        calibration,
    ]
    fleet += ["--cached-tokens", shared - shared % PAGE_SIZE, "--plot", folder / "plot.png"]
    predicted = _json_of("simulate", "--trace", folder / "t.csv", *deadline, *fleet)["policies"]
    print("simulated:", {name: predicted[name]["on_time"] for name in ("adaptive", "fixed-high")})


def steps(path: Path, folder: Path, flags: list[str], rate: float | None) -> None:
    """A diffusion model meets deadlines by its steps alone: for lone requests, and then in a burst."""
    lines = path.read_text().splitlines()
    with mercury_serve(DIFFUSION_MODEL, *flags) as (server, _):
        send = partial(_bench, server, folder, cycle(lines))
        send(_FULL_BATCH, "--concurrency", _FULL_BATCH)
        lone = [_alone(server, json.loads(line)["messages"]) for line in lines[-_LONE_TRIES:]]
        met, possible = map(sum, zip(*lone, strict=True))
        print(f"alone, with {_LONE_SHARE:.0%} of the time at high: {met} of {len(lone)} on time")
        print(f"asking for instant was fast enough for {possible}")
        capacity = send(8 * _FULL_BATCH, "--concurrency", _FULL_BATCH)["requests_per_second"]
        alone = send(_FULL_BATCH)["whole_answer_ms"]["p50"]
        rate, deadline = rate or _STEPS_OVERLOAD * capacity, round(_STEPS_PATIENCE * alone)
        print(f"capacity {capacity} a second, {alone} ms alone, deadline {deadline} ms")
        for floor in ("high", "low", "instant"):
            asked = ["--rate", rate, "--deadline-ms", deadline, "--min-quality", floor]
            during = send(round(rate * _STEPS_SECONDS), *asked)
            print(floor, during["deadlines"], during["tokens_by_quality"], flush=True)


def _alone(server: Endpoint, messages: list[dict[str, str]]) -> tuple[bool, bool]:
    """Returns whether a lone request was on time, and whether it is when it asks for `instant` outright.

    The prompt is sent first, so that every timed request finds it in the prefix cache.
    """
    ask = partial(server.chat, messages=messages, max_tokens=ANSWER_TOKENS, temperature=0)
    ask()
    allowed = _LONE_SHARE * statistics.median(timeit.repeat(ask, repeat=3, number=1))
    reply = ask(deadline_ms=1000 * allowed, min_quality="instant").json()
    at_instant = timeit.timeit(partial(ask, quality="instant"), number=1)
    return reply["denoising"]["deadline_met"], at_instant <= allowed


def _bench(server: Endpoint, folder: Path, lines: Iterator[str], count: int, *flags: object) -> Any:
    """Sends the next `count` prompts. None is sent twice, since the suffix store would draft its answer."""
    (data := folder / "prompts.jsonl").write_text("\n".join(islice(lines, count)))
    sizes = ["--requests", count, "--max-tokens", ANSWER_TOKENS, "--warmup", 0]
    return _json_of("bench", server.url, "--data", data, *sizes, *flags)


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


def _json_of(*arguments: object) -> Any:
    result = run_mercury(*arguments, "--json")
    if not result.stdout:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["burst", "steps", "decide"])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--calibration", type=Path, help="the model's, which the burst needs")
    parser.add_argument(
        "--rate", type=float, help="for `steps`, in place of 1.6 times the capacity"
    )
    given, flags = parser.parse_known_args()
    if given.part == "decide":
        decide()
    elif not (given.data and (given.calibration or given.part == "steps")):
        parser.error("this needs a prompt file, and the burst also --calibration")
    else:
        with loopback_only(), TemporaryDirectory() as folder:
            if given.part == "steps":
                own = ["--calibration", str(given.calibration)] if given.calibration else []
                steps(given.data, Path(folder), flags + own, given.rate)
            else:
                burst(given.data, given.calibration, Path(folder), flags)


if __name__ == "__main__":
    main()
