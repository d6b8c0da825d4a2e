"""Measures docs/benchmarks/diffusion.md. DATA is the folder of the workloads.

python -m benchmarks.diffusion ladder DATA --plot ladder.png
python -m benchmarks.diffusion {options,tasks,drafts} DATA
"""

import argparse
import json
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.formats import SCHEMAS, conforms
from mercury_engines import Engine, Result, Sampling
from mercury_engines.convert.block.running import agreement
from mercury_engines.models.sources.source import DEFAULT_MODEL, DIFFUSION_MODEL, SMALL_MODEL
from mercury_engines.sampling import RUNGS
from mercury_serve import LLM, SamplingParams
from mercury_serve.bench.scores import Estimate, proportion, ratio
from mercury_serve.config import Settings
from mercury_serve.replica.evaluation import PinnedPolicy
from mercury_serve.replica.loading import load_engine
from mercury_serve.replica.profile import profile_of
from mercury_serve.text.datasets import read_rows
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.strict import StrictText

ANSWER_TOKENS, FULL_BATCH, ROUNDS, ALONE = 64, 32, 6, 4
_DOUBLED = re.compile(r"\b([^\W\d]+)\s+\1\b", re.IGNORECASE)
_OPTIONS: dict[str, dict[str, Any]] = {
    "threshold 0.5": {"threshold": 0.5},
    **{
        f"threshold 0.5, {order}": {"threshold": 0.5, "order": order}
        for order in ("left_to_right", "confidence", "entropy", "margin", "plan_first", "random")
    },
    "threshold 0.5, block_size 3": {"threshold": 0.5, "block_size": 3},
    "threshold 0.5, refine_steps 2": {"threshold": 0.5, "refine_steps": 2},
    "threshold 0.5, editing_threshold 0.9": {"threshold": 0.5, "editing_threshold": 0.9},
    "factor 1": {"factor": 1.0},
    "credit": {"credit": True},
    "denoising_steps 14": {"denoising_steps": 14},
    "denoising_steps 14, cosine": {"denoising_steps": 14, "schedule": "cosine"},
    **{f"preset {name}": {"preset": name} for name in ("long", "code", "chat")},
}


class Contender:
    """A model as a replica runs it, with each request kept at its own pace."""

    def __init__(self, model: str, **settings: Any) -> None:
        own = Settings(model=model, self_check=False, max_model_len=2048, **settings)
        self.text = ModelText.load(own)
        self.engine: Engine = load_engine(own, self.text)
        self._policy = PinnedPolicy(profile_of(self.engine, own), [])
        self._is_strict = StrictText(self.text.tokenizer.decode).after(())

    def prompts(self, path: Path) -> list[list[int]]:
        return [row.token_ids(self.text.tokenizer) for row in read_rows(path)]

    def answer(self, prompts: Sequence[Sequence[int]], **pace: Any) -> list[Result]:
        sampling = Sampling(**{"max_new_tokens": ANSWER_TOKENS, "temperature": 0} | pace)
        return self.engine.generate(
            prompts, sampling, is_strict=self._is_strict, policy=self._policy
        )

    def timed(self, prompts: Sequence[Sequence[int]], **pace: Any) -> tuple[list[Result], float]:
        self.engine.drafter.forget_answers()
        started = time.perf_counter()
        return self.answer(prompts, **pace), time.perf_counter() - started

    def right(self, path: Path, **pace: Any) -> list[bool]:
        """An answer is right if it holds one of its row's strings."""
        texts = self.texts(self.answer(self.prompts(path), **pace))
        wanted = (row.fields["answer"] for row in read_rows(path))
        return [
            any(each.lower() in text.lower() for each in own)
            for text, own in zip(texts, wanted, strict=True)
        ]

    def texts(self, results: Sequence[Result]) -> list[str]:
        return [self.text.tokenizer.decode(result.token_ids) for result in results]


def ladder(model: str, data: Path, plot: Path | None) -> None:
    """The contenders take turns on each batch, so that a drift in the machine's speed affects all."""
    block, unedited = Contender(model), Contender(model, token_editing=False)
    ways = {rung: (block, {"quality": rung}) for rung in RUNGS}
    # The two lowest rungs never edit.
    ways |= {f"{rung}, unedited": (unedited, {"quality": rung}) for rung in RUNGS[:2]}
    ways |= {
        method: (Contender(model, method=method), {}) for method in ("autoregressive", "verify")
    }
    ways[DEFAULT_MODEL] = Contender(DEFAULT_MODEL), {}
    prompts = block.prompts(data / "support.jsonl")
    batches: defaultdict[str, list[tuple[list[Result], float]]] = defaultdict(list)
    lone: defaultdict[str, list[tuple[list[Result], float]]] = defaultdict(list)
    for contender, _ in ways.values():
        contender.answer(prompts[-2:], max_new_tokens=4)
    for turn in range(ROUNDS):
        batch = prompts[turn * FULL_BATCH :][:FULL_BATCH]
        for name, (contender, pace) in ways.items():
            # The first rung would otherwise prefill the questions for the others.
            contender.answer(batch, max_new_tokens=1)
            batches[name].append(contender.timed(batch, **pace))
            lone[name] += [contender.timed([prompt], **pace) for prompt in batch[:ALONE]]
    table = {}
    for name, (contender, pace) in ways.items():
        results = [result for own, _ in batches[name] for result in own]
        table[name] = _text_figures(contender, results, data, pace) | {
            "batch tokens a second": _speed(batches[name]),
            "batch speed over unedited high": ratio(
                *([seconds for _, seconds in batches[each]] for each in ("high, unedited", name))
            ),
            "steps per 32 alone": _steps([own for (own,), _ in lone[name]]),
            "lone tokens a second": _speed(lone[name]),
        }
    _show(table)
    if plot:
        _plot(table, plot)


def options(model: str, data: Path) -> None:
    """Each sampler option, with how many of its tokens the model would have written causally."""
    block, causal = Contender(model), Contender(model, method="autoregressive")
    prompts = block.prompts(data / "support.jsonl")[: 2 * FULL_BATCH]
    for name, pace in {"threshold 0.9": {"threshold": 0.9}, **_OPTIONS}.items():
        results = block.answer(prompts, **pace)
        own = agreement(causal.engine, prompts, [result.token_ids for result in results])
        _show({f"{name} (causal agreement {own:.3f})": _text_figures(block, results, data, pace)})


def tasks(model: str, data: Path) -> None:
    """Schemas and infilling, one request at a time. The gap is the last line but one of a solution."""
    questions = [row.question for row in read_rows(data / "support.jsonl")[:30]]
    problems = map(json.loads, (data / "humaneval.jsonl").read_text().splitlines())
    programs = [(each["prompt"] + each["canonical_solution"]).rstrip() for each in problems]
    gaps = [program.rsplit("\n", 2) for program in programs[:40]]
    for name, method in (model, "block"), (model, "autoregressive"), (DEFAULT_MODEL, "verify"):
        with LLM(name, method=method) as llm:
            schemas, infills, valid, right = [], [], 0, 0
            for question, schema in zip(questions, cycle(SCHEMAS)):
                turns = [{"role": "user", "content": f"Describe this message in JSON: {question}"}]
                params = SamplingParams(temperature=0, max_tokens=128, guided_json=schema)
                schemas += llm.chat(turns, params)
                valid += conforms(schemas[-1].outputs[0].text, schema)
            for before, line, after in gaps:
                params = SamplingParams(temperature=0, max_tokens=32, suffix=f"\n{after}\n")
                infills += llm.generate(f"{before}\n", params)
                right += infills[-1].outputs[0].text.split("\n")[0].strip() == line.strip()
        for task, count, answers in ("valid", valid, schemas), ("infills right", right, infills):
            bodies = [answer.response for answer in answers]
            steps = ratio(
                [32 * body["denoising"]["steps"] for body in bodies],
                [body["usage"]["completion_tokens"] for body in bodies],
            )
            print(f"{name}, {method}: {count} of {len(bodies)} {task}; steps per 32", _text(steps))


def drafts(model: str, data: Path) -> None:
    """The model and `mercury-mini`, each as the draft model of `mercury-small`."""
    targets = {name: Contender(SMALL_MODEL, draft_model=name) for name in (DEFAULT_MODEL, model)}
    large = targets[DEFAULT_MODEL]
    prompts = large.prompts(data / "support.jsonl")[: 2 * FULL_BATCH]
    answers = [result.token_ids for result in large.answer(prompts)]
    for name in targets:
        small = Contender(name, method="autoregressive").engine
        print(name, "same token on support:", agreement(small, prompts, answers), flush=True)
    for workload, stride in (("support", 6), ("mixed", 12)):
        timings = defaultdict(list)
        for prompt in large.prompts(data / f"{workload}.jsonl")[::stride]:
            for name, target in targets.items():
                timings[name].append(target.timed([prompt[-1024:]])[1])
        print(
            workload,
            "speed over mercury-mini's drafts:",
            _text(ratio(*timings.values())),
            flush=True,
        )


def _text_figures(
    contender: Contender, results: Sequence[Result], data: Path, pace: Mapping[str, Any]
) -> dict[str, Estimate]:
    doubled = [bool(_DOUBLED.search(text)) for text in contender.texts(results)]
    right = contender.right(data / "policy-facts.jsonl", **pace)
    return {
        "steps per 32": _steps(results),
        "right": Estimate(*(len(right) * share for share in proportion(right))),
        "doubled": proportion(doubled),
    }


def _steps(results: Sequence[Result]) -> Estimate:
    return ratio([32 * r.steps for r in results], [len(r.token_ids) for r in results])


def _speed(timings: Sequence[tuple[Sequence[Result], float]]) -> Estimate:
    tokens = [sum(len(result.token_ids) for result in results) for results, _ in timings]
    return ratio(tokens, [seconds for _, seconds in timings])


def _text(estimate: Estimate) -> str:
    return "{:.4g} ({:.3g}-{:.4g})".format(*estimate)


def _show(table: Mapping[str, Mapping[str, Estimate]]) -> None:
    for name, row in table.items():
        print(
            f"{name}:", "; ".join(f"{key} {_text(value)}" for key, value in row.items()), flush=True
        )


def _plot(table: Mapping[str, Mapping[str, Estimate]], path: Path) -> None:
    figure = Figure((13, 4.5), layout="constrained")
    labels = {
        "right": "Right answers, of 48",
        "lone tokens a second": "Tokens a second, alone",
        "batch tokens a second": "Tokens a second in a full batch",
    }
    for axes, (column, label) in zip(figure.subplots(1, 3), labels.items(), strict=True):
        for name, row in table.items():
            x, y = row["steps per 32 alone"], row[column]
            errors = [
                [[abs(each.value - each.low)], [abs(each.high - each.value)]] for each in (y, x)
            ]
            axes.errorbar(
                x.value, y.value, *errors, "o" if name in RUNGS else "s", capsize=3, label=name
            )
        axes.set(xlabel="Steps for 32 tokens, alone", ylabel=label, xlim=0, ylim=0)
    figure.legend(*axes.get_legend_handles_labels(), title="95% intervals", loc="outside right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["ladder", "options", "tasks", "drafts"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DIFFUSION_MODEL)
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    if given.part == "ladder":
        ladder(given.model, given.data, given.plot)
    else:
        {"options": options, "tasks": tasks, "drafts": drafts}[given.part](given.model, given.data)


if __name__ == "__main__":
    main()
