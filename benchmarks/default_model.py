"""Measures mercury-mini for docs/benchmarks/README.md. Run it with nothing else on the machine.

python -m benchmarks.default_model {exact,yield,profile} support.jsonl mixed.jsonl
"""

import argparse
import json
import time
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from mercury_engines import Engine, Sampling
from mercury_serve.bench.load import RequestTiming
from mercury_serve.bench.report import tokens_per_step
from mercury_serve.config import Settings
from mercury_serve.replica.evaluation import PinnedPolicy
from mercury_serve.replica.loading import load_engine
from mercury_serve.replica.profile import profile_of
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.model_text import ModelText

Report = dict[str, Any]


class Benchmark:
    def __init__(self, files: list[Path], rows: int, max_tokens: int, model: str) -> None:
        self.model = model
        self.files, self.rows, self.max_tokens = files, rows, max_tokens
        self.text = ModelText.load(Settings())
        self.greedy = Sampling(max_new_tokens=max_tokens, temperature=0)

    def prompts(self, path: Path) -> list[list[int]]:
        every = read_rows(path)
        rows = [every[at * len(every) // self.rows] for at in range(self.rows)]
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
            load = partial(Engine.load, "mercury-mini", backend=backend, precision="fp32")
            engine = load()
            alone = [engine.generate([prompt], self.greedy)[0] for prompt in prompts]
            warm = engine.generate(prompts, self.greedy)
            batch = load().generate(prompts, self.greedy)
            engine = load(kv_cache_tokens=tight)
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
        """Tokens a pass with all drafts checked in every pass."""
        engine, report = Engine.load("mercury-mini", max_sequences=8), {}
        torch.set_num_threads(1)
        for path in self.files:
            results = engine.generate(self.prompts(path), self.greedy)
            samples = [
                RequestTiming(
                    text=self.text.tokenizer.decode(r.token_ids),
                    tokens=len(r.token_ids),
                    steps=r.steps,
                )
                for r in results
            ]
            report[path.name] = {"answers": len(samples), **(tokens_per_step(samples) or {})}
        return report

    def profile(self) -> Report:
        """Where an engine's time goes, with one prompt at a time and with eight."""
        report, settings = {}, Settings(model=self.model, self_check=False)
        for path, batch in product(self.files, (1, 8)):
            engine, prompts = load_engine(settings, ModelText.load(settings)), self.prompts(path)
            generate = partial(
                engine.generate, policy=PinnedPolicy(profile_of(engine, settings), [])
            )
            generate(prompts[:1], Sampling(max_new_tokens=1))  # Any shared prefix is cached.
            spent = timed_calls(engine.loop.backend)
            draft = engine.loop.draft
            drafting = timed_calls(draft.backend) if draft else Counter()
            began, results = time.perf_counter(), []
            for start in range(0, len(prompts), batch):
                results += generate(prompts[start : start + batch], self.greedy)
            seconds = time.perf_counter() - began
            spent["draft model"] = drafting.total()
            spent["Python"] = seconds - spent.total()
            report[f"{path.stem}, {batch} at once"] = {
                "tokens a second": round(sum(len(r.token_ids) for r in results) / seconds),
                **{part: f"{each / seconds:.0%}" for part, each in spent.items()},
            }
        return report


def timed_calls(backend: Any) -> Counter[str]:
    """The seconds that its calls take from now on. A pass with a long span counts as prefill."""
    spent: Counter[str] = Counter()

    def timed(name: str, call: Any, *arguments: Any) -> Any:
        is_prefill = name == "forward" and any(len(span.tokens) > 8 for span in arguments[0])
        began, result = time.perf_counter(), call(*arguments)
        spent["prefill" if is_prefill else name] += time.perf_counter() - began
        return result

    for name in ("forward", "head", "denoise", "read_out"):
        setattr(backend, name, partial(timed, name, getattr(backend, name)))
    return spent


def main() -> None:
    parts = {
        "exact": Benchmark.exact,
        "yield": Benchmark.yields,
        "profile": Benchmark.profile,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=8, help="prompts from each file")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--model", default="mercury-mini", help="for the profile")
    options = parser.parse_args()
    benchmark = Benchmark(options.files, options.rows, options.max_tokens, options.model)
    print(json.dumps(parts[options.part](benchmark), indent=2))


if __name__ == "__main__":
    main()
