"""Measures mercury-mini for docs/performance.md. Run it with nothing else on the machine.

python -m benchmarks.default_model {exact,yield,speed} support.jsonl mixed.jsonl
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import httpx
import psutil
import torch
from transformers import AutoModelForCausalLM

from mercury_engines import Engine, Sampling
from mercury_serve.bench.load import Sample
from mercury_serve.bench.report import tokens_per_step
from mercury_serve.config import Settings
from mercury_serve.deploy.host import free_port
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.model_text import ModelText

MERCURY = [sys.executable, "-m", "mercury_serve"]
Report = dict[str, Any]


class Benchmark:
    def __init__(self, files: list[Path], rows: int, max_tokens: int, rounds: int) -> None:
        self.files, self.rows, self.max_tokens, self.rounds = files, rows, max_tokens, rounds
        self.text = ModelText.load(Settings())
        self.greedy = Sampling(max_new_tokens=max_tokens, temperature=0)

    def prompts(self, path: Path, start: int = 0) -> list[list[int]]:
        rows = read_rows(path)[start : start + self.rows]
        return [self.text.tokenizer.encode_chat(row.messages) for row in rows]

    def transformers(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.text.source.folder, dtype=torch.float32)

    def generate(self, model: Any, prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt])
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=self.max_tokens,
            do_sample=False,
        )
        return list(output[0, len(prompt) :].tolist())

    def exact(self) -> Report:
        """How many fp32 answers equal transformers', token for token."""
        prompts = [prompt for path in self.files for prompt in self.prompts(path)]
        model = self.transformers()
        expected = [self.generate(model, prompt) for prompt in prompts]
        tight = max(map(len, prompts)) + self.max_tokens

        def equal(results: list[Any]) -> int:
            return sum(r.token_ids == e for r, e in zip(results, expected, strict=True))

        report: Report = {"answers": len(prompts), "tokens": sum(map(len, expected))}
        for backend in ("onnxruntime", "torch"):
            engine = Engine.load("mercury-mini", backend=backend, precision="fp32")
            alone = [engine.generate([prompt], self.greedy)[0] for prompt in prompts]
            warm = engine.generate(prompts, self.greedy)
            batch = Engine.load("mercury-mini", backend=backend, precision="fp32").generate(
                prompts, self.greedy
            )
            engine = Engine.load(
                "mercury-mini", backend=backend, precision="fp32", kv_cache_tokens=tight
            )
            report[backend] = {
                "alone": equal(alone),
                "in a batch": equal(batch),
                "warm cache": equal(warm),
                "cached tokens": sum(result.cached_tokens for result in warm),
                "small cache": equal(engine.generate(prompts, self.greedy)),
                "preemptions": engine.loop.scheduler.num_preemptions,
            }
        return report

    def yields(self) -> Report:
        """Tokens a pass with all three drafts checked in every pass."""
        engine, report = Engine.load("mercury-mini", max_sequences=8), {}
        torch.set_num_threads(1)
        for path in self.files:
            results = engine.generate(self.prompts(path), self.greedy)
            samples = [
                Sample(
                    text=self.text.tokenizer.decode(r.token_ids),
                    tokens=len(r.token_ids),
                    steps=r.steps,
                )
                for r in results
            ]
            report[path.name] = {"answers": len(samples), **(tokens_per_step(samples) or {})}
        return report

    def speed(self) -> Report:
        """Tokens a second over HTTP, prefill included, in turns. Every turn has fresh prompts."""
        model, rates = self.transformers(), defaultdict(list)
        report: Report = {}
        with ExitStack() as stack:
            servers = {
                m: stack.enter_context(serving("--method", m)) for m in ("verify", "autoregressive")
            }
            for url, _, _ in servers.values():  # Untimed, on rows that no round uses.
                for path in self.files:
                    self.bench(url, path, len(read_rows(path)) - 4, 4, 4)
            self.generate(model, [1])
            start = 0
            for _ in range(self.rounds):
                for clients in (1, 8):
                    for path in self.files:
                        count = self.rows * (1 if clients == 1 else 4)
                        for method, (url, _, _) in servers.items():
                            rates[f"{path.name}, {clients} clients, {method}"].append(
                                self.bench(url, path, start, count, clients)
                            )
                        if clients == 1:
                            began = time.perf_counter()
                            tokens = sum(
                                len(self.generate(model, prompt))
                                for prompt in self.prompts(path, start)
                            )
                            rates[f"{path.name}, transformers"].append(
                                round(tokens / (time.perf_counter() - began), 1)
                            )
                    start += count
            for method, (_, seconds, process) in servers.items():
                (replica,) = [
                    c
                    for c in process.children(recursive=True)
                    if "mercury:Replica" in " ".join(c.cmdline())
                ]
                report[method] = {
                    "start seconds": round(seconds, 1),
                    "replica peak GB": peak_memory(replica.pid) / 1e9,
                }
        return report | {
            name: {"median": statistics.median(r), "rounds": r} for name, r in rates.items()
        }

    def bench(self, url: str, path: Path, start: int, count: int, clients: int) -> float:
        with NamedTemporaryFile(suffix=".jsonl") as part:
            part.write(b"\n".join(path.read_bytes().splitlines()[start : start + count]))
            part.flush()
            flags = {
                "data": part.name,
                "requests": count,
                "concurrency": clients,
                "max-tokens": self.max_tokens,
                "warmup": 0,
            }
            command = [
                *MERCURY,
                "bench",
                url,
                "--json",
                *(f"--{name}={value}" for name, value in flags.items()),
            ]
            result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        if result["failed"]:
            raise RuntimeError(f"requests failed: {result['failed']}")
        return float(result["tokens_per_second"])


@contextmanager
def serving(*flags: str) -> Iterator[tuple[str, float, psutil.Process]]:
    """The URL of a new `mercury serve`, the seconds until it was healthy, and its process."""
    port, began = free_port(), time.perf_counter()
    url = f"http://127.0.0.1:{port}"
    with psutil.Popen([*MERCURY, "serve", "--port", str(port), *flags]) as process:
        try:
            while not is_healthy(url):
                if process.poll() is not None:
                    raise RuntimeError("the server ended while starting")
                time.sleep(0.5)
            yield url, time.perf_counter() - began, process
        finally:
            if process.poll() is None:
                process.send_signal(signal.SIGINT)


def is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def peak_memory(pid: int) -> int:
    """The most resident bytes that a Linux process has had."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    parts = {
        "exact": Benchmark.exact,
        "yield": Benchmark.yields,
        "speed": Benchmark.speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=8, help="prompts from each file")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    benchmark = Benchmark(options.files, options.rows, options.max_tokens, options.rounds)
    print(json.dumps(parts[options.part](benchmark), indent=2))


if __name__ == "__main__":
    main()
