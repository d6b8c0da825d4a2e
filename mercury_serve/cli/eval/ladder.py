"""The part of `mercury eval` that answers at each rung, and plots and stores the result."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from mercury_engines import Engine, Sampling
from mercury_engines.files import require_writable
from mercury_engines.progress import Progress
from mercury_engines.sampling import Preset, Quality
from mercury_serve.bench.evaluation import Evaluation
from mercury_serve.bench.plots import plot_ladder
from mercury_serve.bench.tasks.task import Task
from mercury_serve.cli.output import note
from mercury_serve.config import Settings
from mercury_serve.control.calibration import Calibration
from mercury_serve.replica.evaluation import TrialRunner
from mercury_serve.replica.profile import calibration_path, drafter_fingerprint, profile_of
from mercury_serve.text.defaults import for_masked_model
from mercury_serve.text.model_text import ModelText

_EXAMPLES = 3


@dataclass(frozen=True)
class LadderEvaluation:
    """Runs a task at every rung. If `source` names the data, the result is stored as the calibration."""

    task: Task
    prompts: list[list[int]]
    sampling: Sampling
    with_presets: bool
    concurrency: int
    source: str | None
    plot: Path

    def run(
        self, engine: Engine, settings: Settings, text: ModelText, progress: Progress
    ) -> dict[str, Any]:
        drafter = drafter_fingerprint(settings)
        stored = calibration_path(settings, engine.model.fingerprint, engine.method, drafter)
        if self.source:
            require_writable(stored.parent, "choose another calibration or cache_dir")
        profile = profile_of(engine, settings, calibrated=False)
        runner = TrialRunner(engine, profile, text.tokenizer.decode)
        rungs = cast("list[Quality]", list(profile.rungs))
        samplings = self._samplings(rungs, settings, engine.method)
        trials = runner.run(self.prompts, samplings, self.concurrency, progress)
        batch, in_batch = self.prompts[: settings.max_sequences], None
        if len(batch) > self.concurrency:
            in_batch = runner.run(batch, samplings, len(batch), progress)
        evaluation = Evaluation(trials, self.task, in_batch, profile.draft is not None)
        if self.source:
            Calibration(
                model=settings.name,
                fingerprint=engine.model.fingerprint,
                method=engine.method,
                measure=f"{evaluation.measure}, on {len(self.prompts)} rows of {self.source}",
                rungs=evaluation.records(),
                backend=f"{engine.choice} in {engine.precision}",
                cost=runner.policy.costs.model,
                max_sequences=settings.max_sequences,
                chunk_size=engine.loop.scheduler.config.chunk_size,
                batch_size=len(batch),
                drafter=drafter,
                draft_cost=runner.policy.draft.costs.model if runner.policy.draft else None,
            ).save(stored)
        table = evaluation.table()
        title = f"{settings.name}, {len(self.prompts)} prompts"
        plot_ladder(self.plot, title, self.task.label, table)
        if evaluation.is_above_chance is False:
            note("The score at high is not clearly above chance, so it says nothing of the rungs")
        return {
            "task": self.task.name,
            "above_chance": evaluation.is_above_chance,
            "quality": evaluation.measure,
            "calibrated": stored.exists(),
            "calibration": str(stored) if stored.exists() else None,
            "plot": str(self.plot),
            "rungs": table,
            "examples": evaluation.examples(_EXAMPLES),
        }

    def _samplings(
        self, rungs: list[Quality], settings: Settings, method: str
    ) -> dict[str, Sampling]:
        """Returns the sampling of each rung and preset. Presets are greedy too, so only their steps differ."""
        base = self.sampling
        if self.task.is_long:
            base = replace(base, min_tokens=base.max_new_tokens or 0)
        presets = get_args(Preset) if self.with_presets else ()
        samplings: dict[str, Sampling] = {rung: replace(base, quality=rung) for rung in rungs}
        samplings |= {preset: replace(base, preset=preset) for preset in presets}
        if method == "masked":
            return {n: for_masked_model(s, settings) for n, s in samplings.items()}
        return samplings
