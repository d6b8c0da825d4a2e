"""Chooses how many draft tokens a step checks. At `high`, this changes the speed and never the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from mercury_engines.hooks import HIGH, Decision, SequenceView, StepReport
from mercury_serve.control.cost import CostModel, CostTracker, StepSize

_DECAY = 0.97  # Of the running averages, per step.
_PROBE_EVERY = 12  # While drafting does not pay, one step in this many drafts, to notice a change.
_PRICED_DRAFTS = 8


@dataclass(frozen=True)
class DraftStats:
    """Running averages of speculative decoding, for one sequence in one step that drafts."""

    drafted: float = 2.0
    accepted: float = 1.0
    overhead: float = 0.0
    """The denoiser's time for the whole batch, as a share of the forward pass that follows."""

    def updated(self, report: StepReport) -> "DraftStats":
        def blend(average: float, sample: float) -> float:
            return _DECAY * average + (1 - _DECAY) * sample

        return DraftStats(
            blend(self.drafted, report.drafted / report.drafting_sequences),
            blend(self.accepted, report.accepted / report.drafting_sequences),
            blend(self.overhead, min(1.0, report.draft_seconds / report.pass_seconds)),
        )


def choose_width(
    cost: CostModel, recent: DraftStats, sequences: int, keys: int
) -> tuple[bool, float]:
    """Returns whether drafting raises throughput, and the lowest confidence worth checking a draft token at.

    A draft token pays if its chance of acceptance exceeds the tokens the batch would make in the time it adds.
    """
    plain = cost.pass_seconds(sequences, keys)
    plain_rate = sequences / plain
    wide = cost.pass_seconds(sequences * (1 + recent.drafted), keys)
    wide_rate = sequences * (1 + recent.accepted) / (wide * (1 + recent.overhead))
    extra = max(1.0, recent.drafted)
    per_draft = (cost.pass_seconds(sequences * (1 + extra), keys) - plain) / (sequences * extra)
    return wide_rate > plain_rate, min(0.95, per_draft * max(plain_rate, wide_rate))


class WidthController:
    """Turns speculative decoding on and off, by the costs and acceptance rates that it observes."""

    def __init__(self, cost: CostModel) -> None:
        # The controller's own tracker includes drafting time, which `DraftStats.overhead` would add again.
        self._costs = CostTracker(cost)
        self._recent = DraftStats()
        self._steps_without = 0
        self._is_priced = False

    def plan(self, sequences: int, keys: int) -> tuple[bool, float]:
        """Returns whether this step drafts, and the lowest confidence worth checking a draft token at."""
        pays, min_confidence = choose_width(
            self._costs.model, self._recent, max(1, sequences), keys
        )
        # A probe costs as much as several steps of a large batch, so there it is rarer.
        is_due = self._steps_without + 1 >= max(_PROBE_EVERY, 2 * sequences)
        self._steps_without = 0 if pays or is_due else self._steps_without + 1
        return not self._steps_without, min_confidence

    def decide(self, views: Sequence[SequenceView], keys: int) -> list[Decision]:
        """Returns each sequence's decision at the rung that it asked for."""
        self._is_priced = bool(views) and views[0].prices_drafts
        if self._is_priced:
            drafts, shared = True, self._priced(len(views), keys)
        else:
            drafts, min_confidence = self.plan(len(views), keys)
            shared = Decision(0, min_confidence)
        wanted = [(view.max_width if drafts else 0, view.rung) for view in views]
        distinct = {key: replace(shared, width=key[0], rung=key[1]) for key in set(wanted)}
        return [distinct[key] for key in wanted]

    def _priced(self, sequences: int, keys: int) -> Decision:
        """Returns the costs for a drafter that weighs its own sources.

        The first draft tokens are nearly free while memory bandwidth is the limit, so each has its own price.
        """
        cost, recent = self._costs.model, self._recent
        seconds = cost.pass_seconds(sequences * (1 + recent.drafted), keys) * (1 + recent.overhead)
        passes = [
            cost.pass_seconds(sequences * width, keys) for width in range(1, _PRICED_DRAFTS + 2)
        ]
        rate = sequences * max((1 + recent.accepted) / seconds, 1 / passes[0])
        prices = [min(0.95, (wider - own) * rate / sequences) for own, wider in pairwise(passes)]
        return Decision(0, tokens_per_second=rate, prices=prices)

    def observe(self, report: StepReport) -> None:
        self._costs.observe(StepSize.of(report), report.pass_seconds)
        # A denoiser drafts its whole block at lower rungs, which says nothing of what pays at `high`.
        was_chosen = self._is_priced or all(step.rung == HIGH for step in report.sequences)
        if report.drafting_sequences and was_chosen and not report.prefill_tokens:
            self._recent = self._recent.updated(report)
