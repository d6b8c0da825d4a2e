"""Shares a replica's steps between live requests and the rows of batch jobs, which run in the background."""

import math
from bisect import bisect_right

from mercury_engines.hooks import StepReport
from mercury_serve.control.cost import CostModel

_BESIDE_LIVE = 1.1  # Rows may always lengthen a step that has live requests by this factor.
# Beyond that, rows get twice the time that their jobs need: a few rows a step are less efficient.
# The minimum adds up over steps, so a distant window still progresses where no row fits that factor.
_SAFETY_FACTOR, _MIN_SHARE, _MAX_SHARE = 2.0, 0.08, 0.8
# A step of rows alone may take this many times the shortest step. A new request must wait for it.
_WHILE_BUSY, _WHILE_QUIET = 3.0, 8.0
_QUIET_SECONDS = 60.0
_MIN_WINDOW_SECONDS = 60.0  # A job that is about to expire must not ask for endless replicas.
_MAX_POSITIONS = 8192


class BackgroundBudget:
    """Budgets the time that batch rows get on one replica. `demand` may be called from another thread."""

    def __init__(self) -> None:
        self.work: dict[str, tuple[float, float]] = {}
        """By request id: the seconds of work in the rows that it stands for, and when they are due."""
        self.last_live = -math.inf
        self._credit = 0.0
        """Seconds that the rows are entitled to and have not had yet."""

    def demand(self, now: float) -> float:
        """Returns the share of the replica that would finish the jobs just in time."""
        jobs = list(self.work.values())
        return sum(work / max(_MIN_WINDOW_SECONDS, due - now) for work, due in jobs)

    def observe(self, report: StepReport, cost: CostModel, seconds: float, now: float) -> None:
        if not self.work:
            self._credit = 0.0
            return
        needed = sum(work / max(1.0, due - now) for work, due in self.work.values())
        own = sum(step.positions for step in report.sequences if step.request_id in self.work)
        whole, live = (cost.pass_seconds(report.positions - less, 0) for less in (0, own))
        share = min(max(_MIN_SHARE, _SAFETY_FACTOR * needed), _MAX_SHARE)
        earned = seconds * (share - (1 - live / whole))
        self._credit = min(max(0.0, self._credit + earned), live * _MAX_SHARE / (1 - _MAX_SHARE))

    def spare_positions(
        self, cost: CostModel, taken: int, context: float, now: float, slack: float
    ) -> int:
        """Returns how many positions the rows may add to a step in which live requests have `taken` some.

        `context` is the cached tokens per position. `slack` is the seconds that deadlines let the step grow by.
        """

        def seconds(positions: int) -> float:
            return cost.pass_seconds(positions, int(positions * context))

        if taken:
            self.last_live = now
        alone = _WHILE_QUIET if now - self.last_live > _QUIET_SECONDS else _WHILE_BUSY
        beside = max(_BESIDE_LIVE * seconds(taken), seconds(taken) + min(self._credit, slack))
        limit = beside if taken else alone * seconds(1)
        return bisect_right(range(taken + 1, taken + _MAX_POSITIONS), limit, key=seconds)
