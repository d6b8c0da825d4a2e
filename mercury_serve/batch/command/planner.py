"""Chooses the rung at which a batch job finishes in time. Adding workers comes before lowering quality."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mercury_engines.hooks import HIGH
from mercury_engines.sampling import RUNGS, clamp_rung, is_below

_WINDOW_SECONDS = 120.0
_MIN_SAMPLE_SECONDS = 5.0
_MARGIN, _MARGIN_TO_RISE = 1.1, 1.3  # Rising needs more, or a job would flap between two rungs.


@dataclass(frozen=True, kw_only=True)
class JobGoal:
    """When a batch job must finish, and the quality and workers that it may spend on that."""

    finish_by: float = math.inf
    quality: str = HIGH
    min_quality: str = HIGH
    max_workers: int = 1
    startup_seconds: float = 60.0


class FinishEstimate(NamedTuple):
    """The rung to run at now, and the job's expected speed there once that has been measured."""

    rung: str
    rows_per_second: float | None = None
    seconds_left: float | None = None
    is_late: bool = False
    """The job would be late even with every worker that it can get, at the lowest rung allowed."""


class JobPlanner:
    """Measures a batch job's throughput, and chooses the best rung that meets its `JobGoal`."""

    def __init__(self, goal: JobGoal) -> None:
        self._goal = goal
        self._rung = goal.quality
        self._speeds: Mapping[str, float] = {}
        self._samples: deque[tuple[float, float, float]] = deque()
        """Each is a time, with the total work and worker-seconds by then. A row at `high` is 1 of work."""
        self._work = self._worker_seconds = 0.0
        self._peak_workers, self._grew_at = 0, 0.0

    def finished(self, rung: str, speeds: Mapping[str, float]) -> None:
        """Records a finished row. `speeds` has the speed of each usable rung, relative to `high`."""
        self._speeds = speeds
        self._work += 1 / speeds.get(rung, 1.0)

    def estimate(
        self, now: float, rows_left: int, workers: int, rows_running: int = 0
    ) -> FinishEstimate:
        goal = self._goal
        if workers > self._peak_workers:
            self._peak_workers, self._grew_at = workers, now
        per_worker = self._worker_rate(now, workers, rows_running)
        if not per_worker:
            return FinishEstimate(self._rung)
        # Count on more workers only for one start-up time after the pool last grew.
        startup_left = max(0.0, self._grew_at + goal.startup_seconds - now)
        left = goal.finish_by - now
        worker_seconds = workers * left
        if startup_left and workers < goal.max_workers:
            worker_seconds += (goal.max_workers - workers) * max(0.0, left - startup_left)

        def fits(rung: str, margin: float) -> bool:
            return rows_left * margin <= per_worker * self._speeds.get(rung, 1.0) * worker_seconds

        # A rung that would save nothing is not worth its cost in quality.
        worthwhile = 1.02 * self._speeds.get(goal.quality, 1)
        allowed = (r for r in RUNGS if clamp_rung(r, goal.quality, goal.min_quality) == r)
        rungs = [goal.quality, *(r for r in allowed if self._speeds.get(r, 0) > worthwhile)]
        fastest = max(rungs, key=lambda rung: self._speeds.get(rung, 1.0))
        fitting = (
            r for r in rungs if fits(r, _MARGIN_TO_RISE if is_below(self._rung, r) else _MARGIN)
        )
        self._rung = next(fitting, fastest)
        rate = per_worker * workers * self._speeds.get(self._rung, 1.0)
        return FinishEstimate(self._rung, rate, rows_left / rate, not fits(fastest, 1.0))

    def _worker_rate(self, now: float, workers: int, rows_running: int) -> float:
        """Returns one worker's rows per second at `high`, or 0 if unknown. Running rows count as half done."""
        samples = self._samples
        if not workers:
            return 0.0
        if samples:
            self._worker_seconds += (now - samples[-1][0]) * workers
        half_done = rows_running / 2 if samples else 0
        samples.append((now, self._work + half_done, self._worker_seconds))
        while len(samples) > 2 and samples[1][0] < now - _WINDOW_SECONDS:
            samples.popleft()
        (since, work, seconds), (_, work_now, seconds_now) = samples[0], samples[-1]
        if not self._work or now - since < _MIN_SAMPLE_SECONDS:
            return 0.0
        return max(0.0, work_now - work) / (seconds_now - seconds)
