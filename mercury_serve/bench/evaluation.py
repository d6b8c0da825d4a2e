"""Reduces a model's answers at each rung to the figures that `mercury eval` reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mercury_engines.hooks import HIGH
from mercury_engines.sampling import RUNGS
from mercury_serve.bench.scores import Estimate, agreement, proportion, ratio
from mercury_serve.bench.tasks.task import Task
from mercury_serve.control.calibration import RungRecord, rungs_worth_keeping
from mercury_serve.protocol.replica import Trial

Trials = Mapping[str, Sequence[Trial]]
"""For each rung or preset, the trial of each of the task's rows."""
_MIN_CHANCE = 0.02  # Lucky guesses reach this score even in a task without choices.


@dataclass(frozen=True)
class RungResult:
    """The speed and quality of one rung. `agreement` and `identical` compare its answers with `high`'s."""

    trials: Sequence[Trial]
    tokens_per_second: Estimate
    tokens_per_step: Estimate
    agreement: Estimate
    identical: Estimate
    accuracy: Estimate | None

    @classmethod
    def of(cls, trials: Sequence[Trial], at_high: Sequence[Trial], task: Task) -> "RungResult":
        tokens, pairs = [t.tokens for t in trials], list(zip(trials, at_high, strict=True))
        return cls(
            trials,
            ratio(tokens, [t.seconds for t in trials]),
            ratio(tokens, [t.steps for t in trials]),
            ratio([agreement(own.text, best.text) for own, best in pairs], [1] * len(pairs)),
            proportion([own.text == best.text for own, best in pairs]),
            task.score([trial.text for trial in trials]) if task.score else None,
        )


class Evaluation:
    """The results of every rung on one task."""

    def __init__(self, trials: Trials, task: Task) -> None:
        self.task = task
        self.rungs = {n: RungResult.of(each, trials[HIGH], task) for n, each in trials.items()}
        tokens_per_step = {n: r.tokens_per_step.value for n, r in self.rungs.items() if n in RUNGS}
        self._kept = rungs_worth_keeping(tokens_per_step)

    @property
    def is_above_chance(self) -> bool | None:
        """False if the model is too weak for the task to tell the rungs apart. None if there is no score."""
        accuracy = self.rungs[HIGH].accuracy
        return None if accuracy is None else accuracy.low > max(self.task.chance, _MIN_CHANCE)

    @property
    def measure(self) -> str:
        """Names what `quality` measures. Accuracy is used only if `high`'s is precise enough to divide by."""
        accuracy = self.rungs[HIGH].accuracy
        is_firm = self.is_above_chance and accuracy and accuracy.low > 0.75 * accuracy.value
        return "accuracy relative to high" if is_firm else "agreement with high"

    def quality(self, rung: str) -> float:
        own, best = self.rungs[rung].accuracy, self.rungs[HIGH].accuracy
        if own and best and self.measure.startswith("accuracy"):
            return min(1.0, own.value / best.value)
        return self.rungs[rung].agreement.value

    def table(self) -> dict[str, dict[str, Any]]:
        speed_at_high = self.rungs[HIGH].tokens_per_second.value
        return {
            rung: {
                "tokens_per_second": result.tokens_per_second.to_json(),
                "speed_up": round(result.tokens_per_second.value / speed_at_high, 3),
                "tokens_per_step": result.tokens_per_step.to_json(),
                "score": (result.accuracy or result.agreement).to_json(),
                "agreement": result.agreement.to_json(),
                "identical": result.identical.to_json(),
                "quality": round(self.quality(rung), 4),
                "kept": rung in self._kept if rung in RUNGS else None,
            }
            for rung, result in self.rungs.items()
        }

    def examples(self, count: int) -> list[dict[str, str]]:
        """Returns every rung's answer to the first `count` rows, which are not picked for their scores."""
        return [
            {"prompt": row.question}
            | {rung: result.trials[index].text for rung, result in self.rungs.items()}
            for index, row in enumerate(self.task.rows[:count])
        ]

    def records(self) -> dict[str, RungRecord]:
        def per_step(trials: Sequence[Trial], field: str) -> float:
            return float(sum(getattr(t, field) for t in trials) / sum(t.steps for t in trials))

        return {
            rung: RungRecord(
                tokens_per_step=result.tokens_per_step.value,
                positions_per_step=per_step(result.trials, "positions"),
                rows_per_step=per_step(result.trials, "rows"),
                quality=self.quality(rung),
                kept=rung in self._kept,
            )
            for rung, result in self.rungs.items()
            if rung in RUNGS
        }
