"""The step loop of a GPU, on which the host can work on one half of a batch while the device runs the other.

That hides the host's time, but reads the weights twice. Which costs more depends on the model, the GPU and the
batch, so both ways are timed while serving.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mercury_engines.hooks import StepPolicy, StepReport
from mercury_engines.runner.logits import SampledPass
from mercury_engines.runtime.loop import Step, StepLoop
from mercury_engines.runtime.report import StepMeter

MIN_SEQUENCES = 16
# In each period, the way that seems slower is tried for a few steps.
_TRIAL_STEPS, _PERIOD = 8, 512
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


class _Half(NamedTuple):
    forward: SampledPass
    meter: StepMeter


@dataclass(eq=False)
class OverlappedLoop(StepLoop):
    """A step may return while the pass of half of the batch is still running."""

    tuner: OverlapTuner = field(default_factory=OverlapTuner)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._in_flight: _Half | None = None
        self._reports: list[StepReport] = []
        self._last_finish = self._last_report = time.perf_counter()

    def _step(self, policy: StepPolicy) -> Step:
        size = len(self.scheduler.running) or len(self.scheduler.waiting)
        earlier, self._in_flight = self._in_flight, None
        overlaps = self.tuner.wanted(size)
        if overlaps:
            self._in_flight = self._launch(policy, (size + 1) // 2, earlier)
            outputs, report = self._finish(earlier) if earlier else ([], None)
        else:
            outputs, report = self._finish(earlier) if earlier else super()._step(policy)
        if report:
            now = time.perf_counter()
            self.tuner.observe(size, overlaps or bool(earlier), report, now - self._last_report)
            self._last_report = now
        return outputs, report

    def _launch(self, policy: StepPolicy, count: int, earlier: _Half | None) -> _Half | None:
        """Queues a pass of up to `count` of the sequences that are not in the `earlier` one."""
        busy = {work.sequence: work.rung for work in earlier.forward.batch} if earlier else {}
        whole = self.scheduler.schedule(policy, busy)
        half, running = whole._replace(ready=whole.ready[:count]), set(self.scheduler.running)
        others = whole.ready[count:] + [s for s, rung in busy.items() if rung and s in running]
        started = time.perf_counter()
        try:
            batch = self._draft(half, policy, others)
            meter = StepMeter(batch, started)
            return _Half(self._runner.forward(batch), meter) if batch else None
        except Exception as error:
            self._recover(error, half)
            return None

    def _finish(self, half: _Half) -> Step:
        """Applies a pass, except to the sequences that have left the batch since its launch."""
        gone = {work.sequence for work in half.forward.batch} - set(self.scheduler.running)
        outputs = self._commit(half.forward, self._sample(half.forward, gone))
        if outputs:
            self._reports.append(half.meter.report(outputs, self._last_finish))
        self._last_finish = time.perf_counter()
        report = None
        if len(self._reports) > 1 or (self._reports and self._in_flight is None):
            report, self._reports = _joined(self._reports), []
        return list(outputs.values()), report


def _joined(halves: Sequence[StepReport]) -> StepReport:
    """A policy is told of two halves as one step, in which each sequence advanced once."""
    totals = {
        name: sum(getattr(half, name) for half in halves)
        for name in vars(halves[0])
        if name != "sequences"
    }
    return StepReport(**totals, sequences=[step for half in halves for step in half.sequences])
