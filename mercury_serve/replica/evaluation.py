"""Measures an engine for `mercury eval`: each rung's speed, and a precision's accuracy against fp32."""

import gc
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends import memory
from mercury_engines.hooks import (
    HIGH,
    CascadePlan,
    Decision,
    SequenceStep,
    SequenceView,
    StepPolicy,
    StepReport,
)
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.optimize import fidelity
from mercury_engines.optimize.samples import generate_samples
from mercury_engines.progress import Progress
from mercury_engines.sampling import INSTANT
from mercury_serve.config import Settings
from mercury_serve.control.cost import CostTracker, StepSize
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.control.width import WidthController
from mercury_serve.protocol.replica import Trial
from mercury_serve.replica.loading import calibration_options
from mercury_serve.text.answer import Decode
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.strict import StrictText


class PinnedPolicy(StepPolicy):
    """Picks widths as a replica does, but keeps each request at its rung. `costs` learns the steps' times."""

    def __init__(self, profile: ReplicaProfile, steps: list[SequenceStep]) -> None:
        self._width, self._steps = WidthController(profile.cost), steps
        self.costs = CostTracker(profile.cost)
        self.draft = PinnedPolicy(profile.draft, steps) if profile.draft else None

    def plan_cascade(self) -> CascadePlan:
        return CascadePlan(self.draft or self)

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        return self._width.decide(sequences, sum(s.num_cached for s in sequences))

    def observe(self, report: StepReport) -> None:
        self._width.observe(report)
        self.costs.observe(StepSize.of(report), report.draft_seconds + report.pass_seconds)
        self._steps += (step for step in report.sequences if step.rung)


class TrialRunner:
    """Times answers."""

    def __init__(self, engine: Engine, profile: ReplicaProfile, decode: Decode) -> None:
        self._engine, self._decode = engine, decode
        self._is_strict = StrictText(decode).after(())
        self._steps: list[SequenceStep] = []
        self.policy = PinnedPolicy(profile, self._steps)

    def run(
        self,
        prompts: Sequence[Sequence[int]],
        samplings: Mapping[str, Sampling],
        concurrency: int,
        progress: Progress,
    ) -> dict[str, list[Trial]]:
        """Runs each named sampling on every batch in turn, so that a drift in machine speed affects all."""
        trials: defaultdict[str, list[Trial]] = defaultdict(list)
        for start in range(0, len(prompts), concurrency):
            progress("Prompts", start, len(prompts))
            batch = prompts[start : start + concurrency]
            # Fill the prefix cache first. Otherwise only the first rung would pay for the prefill.
            for rung in (HIGH, INSTANT) if self.policy.draft else (HIGH,):
                one_token = replace(samplings[rung], max_new_tokens=1, min_tokens=0)
                self._engine.generate(batch, one_token, policy=self.policy)
            for name, sampling in samplings.items():
                trials[name] += self._timed(batch, sampling)
        progress("Prompts", len(prompts), len(prompts))
        return dict(trials)

    def _timed(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Trial]:
        self._steps.clear()
        # Lookup would draft this rung's answers from the last rung's.
        self._engine.drafter.forget_answers()
        started = time.perf_counter()
        results = self._engine.generate(
            prompts, sampling, is_strict=self._is_strict, policy=self.policy
        )
        per_step = (time.perf_counter() - started) / sum(result.steps for result in results)
        positions = sum(step.positions for step in self._steps) / len(self._steps)
        rows = sum(step.rows for step in self._steps) / len(self._steps)
        trials = []
        for result in results:
            text, steps = self._decode(result.token_ids), result.steps
            costs = (steps * per_step, steps * positions, steps * rows)
            trials.append(
                Trial(text, len(result.token_ids), steps, *costs, result.finish_reason == "length")
            )
        return trials


FIGURES = ("perplexity_ratio", "top_token_agreement")


class Baseline:
    """The fp32 model's predictions. Make it before loading the engine under test, to hold one at a time."""

    def __init__(
        self,
        settings: Settings,
        text: ModelText,
        original: str | None,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        progress: Progress,
    ) -> None:
        model = _original_of(text, original)
        options: dict[str, Any] = calibration_options(settings, text)
        if text.source.conversion:
            options["method"] = "autoregressive"
        context = max(map(len, prompts)) + (sampling.max_new_tokens or 0)
        engine = Engine.load(
            model,
            backend="torch",
            precision="fp32",
            max_model_len=context,
            progress=progress,
            **options,
        )
        self._samples = generate_samples(
            engine, model.config, prompts, [sampling] * len(prompts), progress, "Answering in fp32"
        )
        logits = fidelity.served_logits(engine, self._samples)
        self._expected = fidelity.predictions(logits, self._samples)
        del engine
        gc.collect()

    def compare(self, engine: Engine) -> dict[str, Any]:
        logits = fidelity.served_logits(engine, self._samples)
        own = fidelity.predictions(logits, self._samples, self._expected)
        return fidelity.compare(self._expected, own, self._samples)


def sizes(engine: Engine) -> dict[str, Any]:
    """Reports sizes: `bytes` of the weights as stored, and `memory_bytes` as this back end holds them."""
    model, choice, kv_cache = engine.model, engine.choice, engine.loop.backend.kv_cache
    float_bytes = None if model.source.is_quantised else 4 if choice.precision == "fp32" else 2
    stored = model.nbytes(choice.precision, float_bytes)
    return {
        "bytes": stored,
        "bits_per_weight": round(8 * stored / model.count(), 3),
        "memory_bytes": memory.weight_bytes(model, choice),
        "kv_bytes_per_token": kv_cache.page_bytes // kv_cache.page_size,
    }


def _original_of(text: ModelText, place: str | None) -> Model:
    """Returns the unquantised, unconverted model. `place` overrides its recorded location."""
    stored = text.source.quantised
    if text.source.imported:
        if place is None:
            raise MercuryError("--original says where the unquantised model is")
        return Model(locate(place))
    if stored is None:
        return Model(replace(text.source, conversion=None))
    known, merged = stored.original, Path(stored.merged) if stored.merged else None
    try:
        source = locate(place or known.model, None if place else known.revision, merged=merged)
    except MercuryError as error:
        raise MercuryError(f"{error}; --original says where the unquantised model is") from error
    model = Model(replace(source, conversion=None))
    if model.base_fingerprint != known.fingerprint:
        raise MercuryError(f"{place or known.model} does not hold the weights that were quantised")
    return model
