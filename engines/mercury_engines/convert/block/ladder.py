"""Finds the thresholds at which a trained model takes a given share of its steps, and measures each rung."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mercury_engines.engine import Result
from mercury_engines.hooks import HIGH, Decision, SequenceView, StepPolicy
from mercury_engines.progress import Progress
from mercury_engines.sampling import STEP_WINDOW

HIGH_THRESHOLD = 0.9
_SHARES_OF_STEPS = {"medium": 0.7, "low": 0.48, "instant": 0.38}
_TRIED = (HIGH_THRESHOLD, 0.7, 0.5, 0.35, 0.2, 0.1, 0.0)

Answer = Callable[[float], Sequence[Result]]
"""Answers some prompts greedily, at a threshold."""


class _WholeBlocks(StepPolicy):
    """Puts no price on a position, so that each request takes the steps that it would on an idle server."""

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        return [Decision(each.max_width, rung=each.rung) for each in sequences]


WHOLE_BLOCKS = _WholeBlocks()


def steps_per_window(results: Sequence[Result]) -> float:
    return STEP_WINDOW * sum(r.steps for r in results) / sum(len(r.token_ids) for r in results)


def find_thresholds(answer: Answer, steps: int | None, progress: Progress) -> Mapping[str, float]:
    """With `steps`, the threshold of `high` is lowered until its answers take that many for 32 tokens."""
    paces = []
    for done, threshold in enumerate(_TRIED, 1):
        paces.append(steps_per_window(answer(threshold)))
        progress("Finding the ladder", done, len(_TRIED))
    # Of two thresholds that give the same pace, the higher one is taken.
    rising = np.minimum.accumulate(paces)[::-1] + 1e-9 * np.arange(len(paces))
    high = min(paces[0], steps or STEP_WINDOW)
    # If no threshold reaches the last share, all savings shrink alike, so that the rungs still differ.
    span = min(high, max(0.0, high - min(paces)) / (1 - min(_SHARES_OF_STEPS.values())))
    shares = {HIGH: 1.0, **_SHARES_OF_STEPS}
    wanted = {rung: high - (1 - share) * span for rung, share in shares.items()}
    found = {
        rung: float(np.interp(pace + 1e-6, rising, _TRIED[::-1])) for rung, pace in wanted.items()
    }
    return {rung: round(threshold, 2) for rung, threshold in found.items()}
