"""Answers prompts at each rung, as a replica would, and records what that took."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mercury_engines import Engine, Sampling
from mercury_engines.hooks import HIGH, Decision, SequenceStep, SequenceView, StepReport
from mercury_engines.progress import Progress
from mercury_serve.control.cost import Batch, CostTracker
from mercury_serve.control.forecast import Profile
from mercury_serve.control.width import WidthController
from mercury_serve.protocol.generation import Trial
from mercury_serve.text.answer import Decode
from mercury_serve.text.strict import StrictText


class TrialRunner:
    """It is the loop's `StepPolicy`: widths as in the service, and rungs as asked."""

    def __init__(self, engine: Engine, profile: Profile, decode: Decode) -> None:
        self._engine, self._decode = engine, decode
        self._is_strict = StrictText(decode).after(())
        self._width = WidthController(profile.cost)
        self.costs = CostTracker(profile.cost)
        self._steps: list[SequenceStep] = []
        engine.loop.policy = self

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        drafts, bar = self._width.plan(len(sequences), sum(s.num_cached for s in sequences))
        return [Decision(s.max_width * drafts, bar, s.rung) for s in sequences]

    def observe(self, report: StepReport) -> None:
        self._width.observe(report)
        self.costs.observe(Batch.of(report), report.draft_seconds + report.pass_seconds)
        self._steps += (step for step in report.sequences if step.rung)

    def run(
        self,
        prompts: Sequence[Sequence[int]],
        paces: Mapping[str, Sampling],
        concurrency: int,
        progress: Progress,
    ) -> dict[str, list[Trial]]:
        """The paces take turns on each batch of prompts, so that a change in the machine's speed hits all."""
        trials: defaultdict[str, list[Trial]] = defaultdict(list)
        for start in range(0, len(prompts), concurrency):
            progress("Prompts", start, len(prompts))
            batch = prompts[start : start + concurrency]
            # Or the first rung alone would pay for the prompts, which the others find cached.
            self._engine.generate(batch, replace(paces[HIGH], max_new_tokens=1, min_tokens=0))
            for name, sampling in paces.items():
                trials[name] += self._timed(batch, sampling)
        progress("Prompts", len(prompts), len(prompts))
        return dict(trials)

    def _timed(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Trial]:
        self._steps.clear()
        started = time.perf_counter()
        results = self._engine.generate(prompts, sampling, is_strict=self._is_strict)
        per_step = (time.perf_counter() - started) / sum(result.steps for result in results)
        positions = sum(step.positions for step in self._steps) / len(self._steps)
        rows = sum(step.rows for step in self._steps) / len(self._steps)
        return [
            Trial(
                self._decode(r.token_ids),
                len(r.token_ids),
                r.steps,
                r.steps * per_step,
                r.steps * positions,
                r.steps * rows,
            )
            for r in results
        ]
