"""Measures batch generation for docs/benchmarks/batch.md. Run it with nothing else on the machine.

python -m benchmarks.batch {throughput,workers,latency} support.jsonl
python -m benchmarks.batch scale
"""

import argparse
import json
import random
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import torch
from openai import OpenAI

from benchmarks.memory import megabytes
from benchmarks.servers import MERCURY, serving
from mercury_engines import Engine, Sampling
from mercury_serve.config import Settings
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.model_text import ModelText

Json = dict[str, Any]

GREEDY = {"max_tokens": 48, "temperature": 0}
TINY = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 512, "hidden_size": 32,
    "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
    "max_position_embeddings": 128, "eos_token_id": 511,
}  # fmt: skip


def write_batch(path: Path, bodies: Iterable[Json]) -> Path:
    with path.open("w") as file:
        for number, body in enumerate(bodies):
            row = {
                "custom_id": str(number),
                "method": "POST",
                "url": "/v1/chat/completions",
                "body": body,
            }
            print(json.dumps(row), file=file)
    return path


def chats(path: Path) -> list[Json]:
    rows = map(json.loads, path.read_text().splitlines())
    return [{"model": "mercury-mini", "messages": row["messages"], **GREEDY} for row in rows]


def run_batch(source: Path, *flags: str) -> Json:
    """Its summary, with the peak memory and the CPU time of its process."""
    output = source.with_name(f"{time.time_ns()}.jsonl")
    run = psutil.Popen(
        [*MERCURY, "batch", source, output, "--json", *flags], stdout=subprocess.PIPE
    )
    peaks = {}
    while run.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            peaks["driver MB"] = int(megabytes("VmHWM", run.pid))
            peaks["CPU seconds"] = round(sum(run.cpu_times()[:2]))
        time.sleep(1)
    return dict(json.loads(run.stdout.read()), **peaks)


def engine_rate(prompts: list[list[int]], method: str) -> float:
    engine = Engine.load("mercury-mini", method=method)
    torch.set_num_threads(1)
    started = time.perf_counter()
    results = engine.generate(prompts, Sampling(max_new_tokens=GREEDY["max_tokens"], temperature=0))
    return sum(len(r.token_ids) for r in results) / (time.perf_counter() - started)


def throughput(folder: Path, data: Path) -> Json:
    """Completion tokens a second after start-up, in turns, on the same 128 rows."""
    source = write_batch(folder / "in.jsonl", chats(data)[:128])
    tokenizer = ModelText.load(Settings()).tokenizer
    prompts = [tokenizer.encode_chat(row.messages) for row in read_rows(data)[:128]]
    rates = defaultdict(list)
    for _ in range(3):
        # A bare engine checks every draft, even where that does not pay.
        rates["engine"].append(max(engine_rate(prompts, m) for m in ("verify", "autoregressive")))
        rates["command"].append(rate_of(run_batch(source)))
    return relative_to("engine", rates)


def workers(folder: Path, data: Path) -> Json:
    """Two one-thread workers on Ray, against two such commands that run together on half of the rows each."""
    bodies, rates = chats(data), defaultdict(list)
    whole = write_batch(folder / "in.jsonl", bodies)
    halves = [write_batch(folder / f"in-{half}.jsonl", bodies[half::2]) for half in (0, 1)]
    for _ in range(3):
        with ThreadPoolExecutor() as pool:
            apart = pool.map(lambda half: run_batch(half, "--threads", "1"), halves)
            rates["processes"].append(sum(map(rate_of, apart)))
        flags = "--threads", "1", "--min-workers", "2", "--max-workers", "2"
        rates["ray"].append(2 * rate_of(run_batch(whole, *flags)))
    return relative_to("processes", rates)


def rate_of(summary: Json) -> float:
    return float(summary["completion_tokens"] / summary["worker_seconds"])


def relative_to(baseline: str, rates: dict[str, list[float]]) -> Json:
    return {
        name: {"rounds": own, "ratio": sum(own) / sum(rates[baseline])}
        for name, own in rates.items()
    }


def scale(folder: Path, data: None) -> Json:
    (folder / "config.json").write_text(json.dumps(TINY))
    report = {}
    for count in (100_000, 1_000_000):
        bodies = (
            {"messages": [{"role": "user", "content": f"Row {n}"}], "max_tokens": 1}
            for n in range(count)
        )
        summary = run_batch(
            write_batch(folder / "in.jsonl", bodies),
            "--model",
            str(folder),
            "--load-format",
            "dummy",
            "--threads",
            "1",
        )
        names = ("rows_generated", "seconds", "worker_seconds", "CPU seconds", "driver MB")
        report[count] = {name: summary[name] for name in names}
    return report


def latency(folder: Path, data: Path) -> Json:
    """The same live questions, a random pause apart, without and with a job, in alternating spells."""
    bodies, pauses, seconds, rows = chats(data), random.Random(0), defaultdict(list), 0
    source = write_batch(folder / "in.jsonl", bodies[100:] * 20)
    (folder / "settings.yaml").write_text(f"batch_store: {folder}/jobs.db")
    with serving("--config", str(folder / "settings.yaml")) as (url, _):
        client = OpenAI(base_url=f"{url}/v1", api_key="unused")
        file = client.files.create(file=source, purpose="batch")
        for spell in range(4):
            questions = bodies[15 * spell : 15 * spell + 15]
            for body in questions:  # Neither side pays for the prompts.
                client.chat.completions.create(**body | {"max_tokens": 1})
            for name in ("alone", "beside a job")[:: 1 if spell % 2 else -1]:
                if name != "alone":
                    job = client.batches.create(
                        input_file_id=file.id,
                        endpoint="/v1/chat/completions",
                        completion_window="24h",
                    )
                    time.sleep(5)
                for body in questions:
                    time.sleep(pauses.uniform(0.2, 1.2))
                    started = time.perf_counter()
                    client.chat.completions.create(**body)
                    seconds[name].append(time.perf_counter() - started)
                if name != "alone":
                    rows += client.batches.cancel(job.id).request_counts.completed
                    time.sleep(3)
    report = {
        name: {f"p{p}": np.percentile(values, p) for p in (50, 95)}
        for name, values in seconds.items()
    }
    return report | {"rows done": rows}


def main() -> None:
    parts = {part.__name__: part for part in (throughput, workers, scale, latency)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("file", nargs="?", type=Path)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        print(json.dumps(parts[options.part](Path(folder), options.file), indent=2))


if __name__ == "__main__":
    main()
