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
"""For each rung or preset, one for each row."""
_NEXT_TO_NOTHING = 0.02  # A score that lucky guesses reach even where there are no choices.


@dataclass(frozen=True)
class RungResult:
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
    def __init__(self, trials: Trials, task: Task) -> None:
        self.task = task
        self.rungs = {
            rung: RungResult.of(each, trials[HIGH], task) for rung, each in trials.items()
        }
        self._kept = rungs_worth_keeping(
            {n: r.tokens_per_step.value for n, r in self.rungs.items() if n in RUNGS}
        )

    @property
    def is_above_chance(self) -> bool | None:
        """If not, the model is too weak for the task, and its scores say nothing of the rungs."""
        accuracy = self.rungs[HIGH].accuracy
        return None if accuracy is None else accuracy.low > max(self.task.chance, _NEXT_TO_NOTHING)

    @property
    def measure(self) -> str:
        """What `quality` is. Accuracy counts only where it is known well enough to divide by."""
        accuracy = self.rungs[HIGH].accuracy
        is_firm = self.is_above_chance and accuracy and accuracy.low > 0.75 * accuracy.value
        return "accuracy relative to high" if is_firm else "agreement with high"

    def quality(self, rung: str) -> float:
        own, best = self.rungs[rung].accuracy, self.rungs[HIGH].accuracy
        if own and best and self.measure.startswith("accuracy"):
            return min(1.0, own.value / best.value)
        return self.rungs[rung].agreement.value

    def table(self) -> dict[str, dict[str, Any]]:
        fastest = self.rungs[HIGH].tokens_per_second.value
        return {
            rung: {
                "tokens_per_second": result.tokens_per_second.to_json(),
                "speed_up": round(result.tokens_per_second.value / fastest, 3),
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
        """The first rows, not the best or the worst."""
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
