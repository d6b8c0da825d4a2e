"""Gives batch workers their rows and records their outcomes. It alone writes, so they need no shared disk."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.command.store import Index, Journal
from mercury_serve.batch.rows import Json, Outcome, RowRequest
from mercury_serve.control.finishing import Finisher, FinishEstimate, Goal

_SILENCE_SECONDS = 15.0  # After this, a worker is taken to be gone.


class Assignment(NamedTuple):
    """What a run has to do."""

    database: Path
    journal: StoragePath
    rows: int
    goal: Goal


class FinishedRow(NamedTuple):
    number: int
    rung: str
    outcome: str


class Status(NamedTuple):
    done: int
    workers: int
    most_workers: int
    worker_seconds: float
    outlook: FinishEstimate
    failure: Exception | None


class Coordinator:
    """Not thread-safe."""

    def __init__(self, assignment: Assignment) -> None:
        self._index, self._journal = Index(assignment.database), Journal(assignment.journal)
        self._rows, self._done = assignment.rows, 0
        self._finisher = Finisher(assignment.goal)
        self._rung = assignment.goal.quality
        self._seen: dict[str, tuple[float, int]] = {}
        self._most_workers, self._worker_seconds = 0, 0.0
        self._failure: Exception | None = None

    def missing(self, start: int, end: int) -> list[tuple[int, RowRequest]]:
        return self._index.missing(start, end)

    def report(
        self, worker: str, rows: Sequence[FinishedRow], running: int, speeds: Mapping[str, float]
    ) -> str:
        """Returns the rung for the rows that it starts next."""
        now = time.time()
        self._worker_seconds += min(_SILENCE_SECONDS, now - self._seen.get(worker, (now, 0))[0])
        self._seen[worker] = now, running
        try:
            if new := [
                row for row in rows if not self._failure and not self._index.has_outcome(row.number)
            ]:
                outcomes = [(row.number, row.outcome) for row in new]
                self._journal.add(outcomes)
                self._index.add_outcomes(outcomes)
        except Exception as error:  # As a full disk. The driver stops the run when it next looks.
            self._failure, new = error, []
        self._done += len(new)
        for row in new:
            self._finisher.finished(row.rung, speeds)
        return self._rung

    def status(self) -> Status:
        now = time.time()
        present = [running for at, running in self._seen.values() if now - at < _SILENCE_SECONDS]
        self._most_workers = max(self._most_workers, len(present))
        outlook = self._finisher.outlook(now, self._rows - self._done, len(present), sum(present))
        self._rung = outlook.rung
        return Status(
            self._done,
            len(present),
            self._most_workers,
            self._worker_seconds,
            outlook,
            self._failure,
        )

    def close(self) -> None:
        self._index.close()


@dataclass
class JobTotals:
    """Tokens and steps are those of the rows that this run generated."""

    rows_reused: int = 0
    rows_generated: int = 0
    rows_failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    steps_by_quality: Counter[str] = field(default_factory=Counter)
    first_error: str | None = None
    may_retry: bool = False

    def counting(self, outcomes: Iterable[tuple[Outcome, bool]]) -> Iterator[Outcome]:
        """Each comes with whether it is new."""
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

    def afterwards(self) -> "JobTotals":
        """That of a later run, which has nothing to do."""
        return JobTotals(self.rows_reused + self.rows_generated, rows_failed=self.rows_failed)

    def counts(self) -> Json:
        own = {
            name: value
            for name, value in vars(self).items()
            if name not in ("first_error", "may_retry")
        }
        return {"rows": self.rows_reused + self.rows_generated + self.rows_failed, **own}
