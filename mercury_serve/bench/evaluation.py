"""Reduces a model's answers at each rung to the figures that `mercury eval` reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from mercury_engines.hooks import HIGH
from mercury_engines.sampling import INSTANT, RUNGS
from mercury_serve.bench.scores import Estimate, agreement, mean, proportion, ratio
from mercury_serve.bench.tasks.task import Task
from mercury_serve.control.calibration import RungRecord, rungs_worth_keeping
from mercury_serve.control.ladder import Pace
from mercury_serve.protocol.replica import Trial

Trials = Mapping[str, Sequence[Trial]]
"""For each rung or preset, the trial of each of the task's rows."""
_MIN_CHANCE = 0.02  # Lucky guesses reach this score even in a task without choices.


class RungResult:
    """The speed and quality of one rung. `agreement` and `identical` compare its answers with `high`'s."""

    def __init__(self, trials: Sequence[Trial], at_high: Sequence[Trial], task: Task) -> None:
        tokens, pairs = [t.tokens for t in trials], list(zip(trials, at_high, strict=True))
        self.tokens_per_second = ratio(tokens, [t.seconds for t in trials])
        self.tokens_per_step = ratio(tokens, [t.steps for t in trials])
        self.agreement = mean([agreement(own.text, best.text) for own, best in pairs])
        self.identical = proportion([own.text == best.text for own, best in pairs])
        self.marks = task.mark([trial.text for trial in trials]) if task.mark else None
        self.accuracy = None if self.marks is None else mean(self.marks)


class Evaluation:
    """The results of every rung on one task."""

    def __init__(
        self,
        trials: Trials,
        task: Task,
        in_batch: Trials | None = None,
        has_draft_model: bool = False,
    ) -> None:
        """`in_batch` has the answers to some of the rows again, from one full batch."""
        self.task, self._trials, self._in_batch = task, trials, in_batch
        self.rungs = {n: RungResult(each, trials[HIGH], task) for n, each in trials.items()}
        # One model's rungs are compared by steps and not by seconds, so the ladder holds on other hardware.
        speed_ups = {
            rung: max(_saving(each, rung, "steps").value for each in (trials, in_batch) if each)
            for rung in RUNGS
            if rung in trials
        }
        self._kept = rungs_worth_keeping(speed_ups)
        if has_draft_model:
            self._kept.append(INSTANT)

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
                "answer_speed_up": _saving(self._trials, rung, "seconds").to_json(),
                "in_a_batch": self._in_batch and _saving(self._in_batch, rung, "seconds").to_json(),
                "length": round(self._length(rung), 3),
                "cut_off": sum(trial.is_cut_off for trial in self._trials[rung]),
                "tokens_per_step": result.tokens_per_step.to_json(),
                "score": (result.accuracy or result.agreement).to_json(),
                "score_change": self._score_change(rung),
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
            {"prompt": row.question} | {rung: own[index].text for rung, own in self._trials.items()}
            for index, row in enumerate(self.task.rows[:count])
        ]

    def records(self) -> dict[str, RungRecord]:
        records = {}
        for rung in (rung for rung in RUNGS if rung in self.rungs):
            tokens, positions, rows = _pace(self._trials[rung])
            records[rung] = RungRecord(
                tokens_per_step=tokens,
                positions_per_step=positions,
                rows_per_step=rows,
                quality=self.quality(rung),
                kept=rung in self._kept,
                length=self._length(rung),
                in_batch=_pace(self._in_batch[rung]) if self._in_batch else None,
            )
        return records

    def _length(self, rung: str) -> float:
        return 1 / _saving(self._trials, rung, "tokens").value

    def _score_change(self, rung: str) -> dict[str, float] | None:
        """Pairs each row's mark with its mark at `high`, which gives a much narrower interval."""
        own, best = self.rungs[rung].marks, self.rungs[HIGH].marks
        if own is None or best is None:
            return None
        return mean([a - b for a, b in zip(own, best, strict=True)]).to_json()


def _saving(trials: Trials, rung: str, field: str) -> Estimate:
    """Returns the total of `field` at `high`, divided by that at `rung`, over the same rows."""
    return ratio(*([getattr(trial, field) for trial in trials[name]] for name in (HIGH, rung)))


def _pace(trials: Sequence[Trial]) -> Pace:
    steps = sum(trial.steps for trial in trials)
    return Pace(*(sum(getattr(trial, name) for trial in trials) / steps for name in Pace._fields))
