"""The rung at which a batch job must run to finish in time. Workers are added before any is lowered."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mercury_engines.hooks import HIGH
from mercury_engines.sampling import RUNGS, clamp_rung, is_below

_WINDOW_SECONDS = 120.0
_FIRST_LOOK_SECONDS = 5.0
_MARGIN, _MARGIN_TO_RISE = 1.1, 1.3


@dataclass(frozen=True, kw_only=True)
class Goal:
    finish_by: float = math.inf
    quality: str = HIGH
    min_quality: str = HIGH
    max_workers: int = 1
    startup_seconds: float = 60.0


class FinishEstimate(NamedTuple):
    rung: str
    rows_per_second: float | None = None
    seconds_left: float | None = None
    is_late: bool = False
    """Even with every worker that can be had, at the lowest rung allowed."""


class Finisher:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._rung = goal.quality
        self._speeds: Mapping[str, float] = {}
        self._samples: deque[tuple[float, float, float]] = deque()
        """The time, and the totals then of work and of workers' seconds. A row at `high` is 1 of work."""
        self._work = self._worker_seconds = 0.0
        self._most_workers, self._grew = 0, 0.0

    def finished(self, rung: str, speeds: Mapping[str, float]) -> None:
        """A row has. `speeds` has each usable rung's, relative to `high`."""
        self._speeds = speeds
        self._work += 1 / speeds.get(rung, 1.0)

    def outlook(
        self, now: float, rows_left: int, workers: int, rows_running: int = 0
    ) -> FinishEstimate:
        goal = self._goal
        if workers > self._most_workers:
            self._most_workers, self._grew = workers, now
        each = self._rate_of_one(now, workers, rows_running)
        if not each:
            return FinishEstimate(self._rung)
        # Workers that have not come within a start-up are not counted on.
        waiting = (
            max(0.0, self._grew + goal.startup_seconds - now) if workers < goal.max_workers else 0.0
        )
        left = goal.finish_by - now

        def fits(rung: str, margin: float) -> bool:
            promised = (goal.max_workers - workers) * max(0.0, left - waiting) if waiting else 0.0
            return rows_left * margin <= each * self._speeds.get(rung, 1.0) * (
                workers * left + promised
            )

        # A rung that would save nothing is not worth its cost in quality.
        worthwhile = 1.02 * self._speeds.get(goal.quality, 1)
        allowed = (r for r in RUNGS if clamp_rung(r, goal.quality, goal.min_quality) == r)
        rungs = [goal.quality, *(r for r in allowed if self._speeds.get(r, 0) > worthwhile)]
        fastest = max(rungs, key=lambda rung: self._speeds.get(rung, 1.0))
        fitting = (
            r for r in rungs if fits(r, _MARGIN_TO_RISE if is_below(self._rung, r) else _MARGIN)
        )
        self._rung = next(fitting, fastest)
        rate = each * workers * self._speeds.get(self._rung, 1.0)
        return FinishEstimate(self._rung, rate, rows_left / rate, not fits(fastest, 1.0))

    def _rate_of_one(self, now: float, workers: int, rows_running: int) -> float:
        """Rows a second at `high`, for one worker. Rows that are running count as half done."""
        samples = self._samples
        if not workers:
            return 0.0
        if samples:
            self._worker_seconds += (now - samples[-1][0]) * workers
        samples.append(
            (now, self._work + (rows_running / 2 if samples else 0), self._worker_seconds)
        )
        while len(samples) > 2 and samples[1][0] < now - _WINDOW_SECONDS:
            samples.popleft()
        (since, work, seconds), (_, work_now, seconds_now) = samples[0], samples[-1]
        if not self._work or now - since < _FIRST_LOOK_SECONDS:
            return 0.0
        return max(0.0, work_now - work) / (seconds_now - seconds)
