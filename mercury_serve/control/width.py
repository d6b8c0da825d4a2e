"""Chooses how many drafts a step checks. At `high`, that changes speed and never the answer."""

from dataclasses import dataclass

from mercury_engines.hooks import HIGH, StepReport
from mercury_serve.control.cost import CostModel, CostTracker, StepSize

_MEMORY = 0.97  # Of the running averages, per step.
_PROBE_EVERY = (
    12  # While drafting does not pay, one step in this many drafts anyway, to notice a change.
)


@dataclass(frozen=True)
class Yield:
    """Running averages for one sequence in one drafting step."""

    drafted: float = 2.0
    accepted: float = 1.0
    overhead: float = 0.0
    """The denoiser's time for the whole batch, as a share of the pass that follows."""

    def updated(self, report: StepReport) -> "Yield":
        def blend(average: float, sample: float) -> float:
            return _MEMORY * average + (1 - _MEMORY) * sample

        return Yield(
            blend(self.drafted, report.drafted / report.drafting_sequences),
            blend(self.accepted, report.accepted / report.drafting_sequences),
            blend(self.overhead, min(1.0, report.draft_seconds / report.pass_seconds)),
        )


def choose_width(cost: CostModel, recent: Yield, sequences: int, keys: int) -> tuple[bool, float]:
    """Whether drafting raises tokens a second, and the least confidence that earns a draft its place.

    A draft pays if its chance of being kept exceeds what the batch would make in the time it adds.
    """
    plain = cost.pass_seconds(sequences, keys)
    plain_rate = sequences / plain
    wide = cost.pass_seconds(sequences * (1 + recent.drafted), keys)
    wide_rate = sequences * (1 + recent.accepted) / (wide * (1 + recent.overhead))
    extra = max(1.0, recent.drafted)
    per_draft = (cost.pass_seconds(sequences * (1 + extra), keys) - plain) / (sequences * extra)
    return wide_rate > plain_rate, min(0.95, per_draft * max(plain_rate, wide_rate))


class WidthController:
    def __init__(self, cost: CostModel) -> None:
        # Not the controller's tracker, whose steps include drafting: `Yield.overhead` would count it twice.
        self._costs = CostTracker(cost)
        self._recent = Yield()
        self._steps_without = 0

    def plan(self, sequences: int, keys: int) -> tuple[bool, float]:
        """Whether this step drafts, and the least confidence that earns a draft its place."""
        pays, min_confidence = choose_width(
            self._costs.model, self._recent, max(1, sequences), keys
        )
        self._steps_without = 0 if pays else (self._steps_without + 1) % _PROBE_EVERY
        return not self._steps_without, min_confidence

    def observe(self, report: StepReport) -> None:
        self._costs.observe(StepSize.of(report), report.pass_seconds)
        # Lower rungs keep more drafts, and would make drafting look better than it is at `high`.
        is_exact = all(step.rung == HIGH for step in report.sequences)
        if report.drafting_sequences and is_exact and not report.prefill_tokens:
            self._recent = self._recent.updated(report)
