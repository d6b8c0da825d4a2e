"""Batch rows on a replica that serves live requests: what they may take, and what they ask for."""

import math
from bisect import bisect_right

from mercury_engines.hooks import StepReport
from mercury_serve.control.cost import CostModel

_BESIDE_LIVE = 1.1  # By this factor they may lengthen a step that has live work in it.
# Beyond that they get twice the time that their windows need, since few rows a step are less efficient.
_SAFETY, _LARGEST_SHARE = 2.0, 0.8
# Alone, their step may take this many times the shortest, since a live request must wait for it.
_WHILE_BUSY, _WHILE_QUIET = 3.0, 8.0
_QUIET_SECONDS = 60.0
_LEAST_SECONDS = 60.0  # A job that is about to expire must not ask for a fleet without end.
_MOST_POSITIONS = 8192


class Background:
    """`demand` may be asked from another thread."""

    def __init__(self) -> None:
        self.work: dict[str, tuple[float, float]] = {}
        """By request: the seconds of work that it stands for, and when they are due."""
        self.last_live = -math.inf
        self._owed = 0.0
        """Seconds of their share that they have not had yet."""

    def demand(self, now: float) -> float:
        """The share of the replica that would finish the jobs just in time."""
        return sum(work / max(_LEAST_SECONDS, due - now) for work, due in list(self.work.values()))

    def observe(self, report: StepReport, cost: CostModel, seconds: float, now: float) -> None:
        if not self.work:
            self._owed = 0.0
            return
        needed = sum(work / max(1.0, due - now) for work, due in self.work.values())
        own = sum(step.positions for step in report.sequences if step.request_id in self.work)
        whole, live = (cost.pass_seconds(report.positions - less, 0) for less in (0, own))
        owed = self._owed + seconds * (min(_LARGEST_SHARE, _SAFETY * needed) - (1 - live / whole))
        self._owed = min(max(0.0, owed), live * _LARGEST_SHARE / (1 - _LARGEST_SHARE))

    def spare_positions(
        self, cost: CostModel, taken: int, context: float, now: float, slack: float
    ) -> int:
        """`context` is the cached keys that a position brings, and `slack` what deadlines leave of a step."""

        def seconds(positions: int) -> float:
            return cost.pass_seconds(positions, int(positions * context))

        if taken:
            self.last_live = now
        alone = _WHILE_QUIET if now - self.last_live > _QUIET_SECONDS else _WHILE_BUSY
        beside = max(_BESIDE_LIVE * seconds(taken), seconds(taken) + min(self._owed, slack))
        limit = beside if taken else alone * seconds(1)
        return bisect_right(range(taken + 1, taken + _MOST_POSITIONS), limit, key=seconds)
