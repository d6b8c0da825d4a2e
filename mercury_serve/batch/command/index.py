"""A run's scratch database: every row's request, its place in the order of work, and its outcome."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from mercury_engines import MercuryError
from mercury_serve.batch.rows import Outcome, Request, Row

_SHOWN_REPEATS = 5


class Index:
    """It is rebuilt by every run, so nothing here needs to survive a crash."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        self._db.executescript("""
            PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
            CREATE TABLE IF NOT EXISTS rows (number INTEGER PRIMARY KEY, line, id, prefix, request);
            CREATE TABLE IF NOT EXISTS outcomes (number INTEGER PRIMARY KEY, outcome);
            CREATE TABLE IF NOT EXISTS queue (place INTEGER PRIMARY KEY, number INTEGER);
        """)

    def close(self) -> None:
        self._db.close()

    def add_rows(self, rows: Iterable[Row]) -> tuple[int, int]:
        """Returns how many there are, and how many of them can be asked."""
        total = usable = 0
        self._db.execute("BEGIN")
        for total, (line, row_id, request, _) in enumerate(rows, 1):
            if isinstance(request, Request):
                usable += 1
                work = request.prefix_key(), json.dumps(request)
                self._db.execute(
                    "INSERT INTO rows VALUES (?, ?, ?, ?, ?)", (total, line, row_id, *work)
                )
            else:
                self._db.execute(
                    "INSERT INTO rows VALUES (?, ?, ?, NULL, NULL)", (total, line, row_id)
                )
                self._db.execute(
                    "INSERT INTO outcomes VALUES (?, ?)", (total, Outcome.of(request).encode())
                )
        self._db.execute("COMMIT")
        return total, usable

    def refuse_repeated_ids(self) -> None:
        repeats = self._db.execute(
            "SELECT id, min(line), max(line) FROM rows WHERE id IS NOT NULL "
            "GROUP BY id HAVING count(*) > 1 ORDER BY 2 LIMIT ?",
            (_SHOWN_REPEATS,),
        ).fetchall()
        if repeats:
            listed = "; ".join(
                f"{name!r:.60} on lines {first} and {last}" for name, first, last in repeats
            )
            raise MercuryError(f"ids are repeated: {listed}")

    def add_outcomes(self, outcomes: Iterable[tuple[int, str]]) -> None:
        """A row's first outcome stands."""
        self._db.execute("BEGIN")
        self._db.executemany("INSERT OR IGNORE INTO outcomes VALUES (?, ?)", outcomes)
        self._db.execute("COMMIT")

    def line_up(self) -> int:
        """Queue the rows that have no outcome, with shared prefixes together. Returns their number."""
        return self._db.execute(
            "INSERT INTO queue (number) SELECT number FROM rows "
            "WHERE number NOT IN (SELECT number FROM outcomes) ORDER BY prefix, number"
        ).rowcount

    def missing(self, start: int, end: int) -> list[tuple[int, Request]]:
        """Those of a stretch of the queue."""
        found = self._db.execute(
            "SELECT number, request FROM queue JOIN rows USING (number) WHERE place > ? AND place <= ? "
            "AND number NOT IN (SELECT number FROM outcomes) ORDER BY place",
            (start, end),
        )
        return [(number, Request(*json.loads(request))) for number, request in found]

    def has_outcome(self, number: int) -> bool:
        return (
            self._db.execute("SELECT 1 FROM outcomes WHERE number = ?", (number,)).fetchone()
            is not None
        )

    def outcomes(self) -> Iterator[tuple[Outcome, bool]]:
        """In the input's order, each with whether it was in this run's queue."""
        self._db.execute("CREATE INDEX IF NOT EXISTS queued ON queue (number)")
        found = self._db.execute(
            "SELECT outcome, EXISTS (SELECT 1 FROM queue WHERE queue.number = outcomes.number) "
            "FROM outcomes ORDER BY number"
        )
        return ((Outcome.decode(text), bool(is_new)) for text, is_new in found)
