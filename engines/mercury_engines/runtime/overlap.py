"""Decides when a batch runs as two halves, so that the host works on one while the GPU runs the other.

That hides the host's time, but reads the weights twice. Which costs more depends on the model, the GPU and the
batch, so both ways are timed while serving.
"""

from collections.abc import Sequence

from mercury_engines.hooks import StepReport

MIN_SEQUENCES = 16
_TRIAL_STEPS, _PERIOD = (
    8,
    512,
)  # In each period, the way that seems slower is tried for a few steps.
_DECAY = 0.8


class OverlapTuner:
    """Learns the seconds per position with and without overlap, by the bit length of the batch's size."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[int, bool], float] = {}
        self._steps: dict[int, int] = {}

    def wanted(self, sequences: int) -> bool:
        if sequences < MIN_SEQUENCES:
            return False
        size = sequences.bit_length()
        whole, halves = (self._seconds.get((size, way)) for way in (False, True))
        if whole is None or halves is None:
            return whole is not None
        is_trial = self._steps[size] % _PERIOD < _TRIAL_STEPS
        return (halves < whole) != is_trial

    def observe(self, sequences: int, overlapped: bool, report: StepReport, seconds: float) -> None:
        """`seconds` runs from the end of the previous step, so it includes all of the host's work."""
        size, rate = sequences.bit_length(), seconds / report.positions
        usual = self._seconds.get((size, overlapped), rate)
        self._seconds[size, overlapped] = _DECAY * usual + (1 - _DECAY) * min(rate, 2 * usual)
        self._steps[size] = self._steps.get(size, 0) + 1


def joined(halves: Sequence[StepReport]) -> StepReport:
    """A policy is told of two halves as one step, in which each sequence advanced once."""
    totals = {
        name: sum(getattr(half, name) for half in halves)
        for name in vars(halves[0])
        if name != "sequences"
    }
    return StepReport(**totals, sequences=[step for half in halves for step in half.sequences])
