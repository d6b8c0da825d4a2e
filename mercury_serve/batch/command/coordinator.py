"""Gives batch workers their rows and records the outcomes. Workers never write, so they need no shared disk."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.command.planner import FinishEstimate, JobGoal, JobPlanner
from mercury_serve.batch.command.store import Index, Journal
from mercury_serve.offline.rows import Json, Outcome, RowRequest

_SILENCE_SECONDS = 15.0  # A worker that has not reported for this long is taken to be gone.


class Assignment(NamedTuple):
    """The work left for one run: `rows` rows, which are queued in the index at `database`."""

    database: Path
    journal: StoragePath
    rows: int
    goal: JobGoal


class FinishedRow(NamedTuple):
    """A row's number, the rung at which it ran, and its encoded `Outcome`."""

    number: int
    rung: str
    outcome: str


class Status(NamedTuple):
    """A snapshot of a run's progress."""

    done: int
    workers: int
    peak_workers: int
    worker_seconds: float
    estimate: FinishEstimate
    failure: Exception | None


class Coordinator:
    """Owns the index and the journal during a run. Workers call its methods by name. It is not thread-safe."""

    def __init__(self, assignment: Assignment) -> None:
        self._index, self._journal = Index(assignment.database), Journal(assignment.journal)
        self._rows, self._done = assignment.rows, 0
        self._finisher = JobPlanner(assignment.goal)
        self._rung = assignment.goal.quality
        self._last_reports: dict[str, tuple[float, int]] = {}  # The time, and the rows running.
        self._peak_workers, self._worker_seconds = 0, 0.0
        self._failure: Exception | None = None

    def missing(self, start: int, end: int) -> list[tuple[int, RowRequest]]:
        return self._index.missing(start, end)

    def report(
        self, worker: str, rows: Sequence[FinishedRow], running: int, speeds: Mapping[str, float]
    ) -> str:
        """Records a worker's finished rows, and returns the rung for the rows that the worker starts next."""
        now = time.time()
        self._worker_seconds += min(
            _SILENCE_SECONDS, now - self._last_reports.get(worker, (now, 0))[0]
        )
        self._last_reports[worker] = now, running
        try:
            new = [r for r in rows if not self._failure and not self._index.has_outcome(r.number)]
            if new:
                outcomes = [(row.number, row.outcome) for row in new]
                self._journal.add(outcomes)
                self._index.add_outcomes(outcomes)
        except Exception as error:  # A full disk, for example. The driver stops at its next poll.
            self._failure, new = error, []
        self._done += len(new)
        for row in new:
            self._finisher.finished(row.rung, speeds)
        return self._rung

    def status(self) -> Status:
        now = time.time()
        present = [
            running for at, running in self._last_reports.values() if now - at < _SILENCE_SECONDS
        ]
        workers = len(present)
        self._peak_workers = max(self._peak_workers, workers)
        estimate = self._finisher.estimate(now, self._rows - self._done, workers, sum(present))
        self._rung = estimate.rung
        return Status(
            self._done, workers, self._peak_workers, self._worker_seconds, estimate, self._failure
        )

    def close(self) -> None:
        self._index.close()


@dataclass
class JobTotals:
    """The counts in a job's summary. Tokens and steps cover only the rows that this run generated."""

    rows_reused: int = 0
    rows_generated: int = 0
    rows_failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    steps_by_quality: Counter[str] = field(default_factory=Counter)
    first_error: str | None = None
    may_retry: bool = False

    def counting(self, outcomes: Iterable[tuple[Outcome, bool]]) -> Iterator[Outcome]:
        """Passes the outcomes through while counting them. Each is paired with whether this run produced it."""
        for outcome, is_new in outcomes:
            if outcome.failed:
                self.rows_failed += 1
                self.may_retry |= outcome.may_be_retried
                self.first_error = self.first_error or outcome.body["error"]["message"]
            elif is_new:
                self.rows_generated += 1
                self.prompt_tokens += outcome.usage["prompt_tokens"]
                self.completion_tokens += outcome.usage["completion_tokens"]
                self.steps_by_quality.update(outcome.body["denoising"]["steps_by_quality"])
            else:
                self.rows_reused += 1
            yield outcome

    def for_rerun(self) -> "JobTotals":
        """Returns the totals that a later run, with nothing left to do, should report."""
        return JobTotals(self.rows_reused + self.rows_generated, rows_failed=self.rows_failed)

    def counts(self) -> Json:
        counts = {"rows": self.rows_reused + self.rows_generated + self.rows_failed, **vars(self)}
        del counts["first_error"], counts["may_retry"]
        return counts
