"""Where workers fetch rows and hand in outcomes. It alone writes, so they need no shared disk."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mercury_serve.batch.command.index import Index
from mercury_serve.batch.command.places import Place
from mercury_serve.batch.command.state import Journal
from mercury_serve.batch.rows import Request
from mercury_serve.control.finishing import Finisher, Goal, Outlook

_SILENCE_SECONDS = 15.0  # After this, a worker is taken to be gone.


class Assignment(NamedTuple):
    """What a run has to do."""

    database: Path
    journal: Place
    rows: int
    goal: Goal


class Handed(NamedTuple):
    number: int
    rung: str
    outcome: str


class Status(NamedTuple):
    done: int
    workers: int
    most_workers: int
    worker_seconds: float
    outlook: Outlook
    failure: Exception | None


class Desk:
    """Not thread-safe."""

    def __init__(self, assignment: Assignment) -> None:
        self._index, self._journal = Index(assignment.database), Journal(assignment.journal)
        self._rows, self._done = assignment.rows, 0
        self._finisher = Finisher(assignment.goal)
        self._rung = assignment.goal.quality
        self._seen: dict[str, tuple[float, int]] = {}
        self._most_workers, self._worker_seconds = 0, 0.0
        self._failure: Exception | None = None

    def missing(self, start: int, end: int) -> list[tuple[int, Request]]:
        return self._index.missing(start, end)

    def hand_in(
        self, worker: str, rows: Sequence[Handed], running: int, speeds: Mapping[str, float]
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
