"""A batch job's rows: the journal of those that are finished, and each run's scratch index."""

import hashlib
import json
import re
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mercury_engines import MercuryError
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.offline.rows import Outcome, Row, RowRequest

_SEGMENT_BYTES = 256 * 1024
_SHOWN_REPEATS = 5
_IS_MISSING = "number = first AND number NOT IN (SELECT number FROM outcomes)"
SEGMENT = re.compile(r"[0-9a-f]{8}-[0-9]{6,}\.jsonl")
"""The names of a journal's files."""


class Journal:
    """The log of finished rows. Object stores cannot append, so each write replaces the last segment."""

    def __init__(self, folder: StoragePath) -> None:
        self._folder = folder
        self._run, self._segments = uuid.uuid4().hex[:8], 0
        self._newest = b""

    def add(self, outcomes: Iterable[tuple[int, str]]) -> None:
        """Writes pairs of a row's number and its encoded outcome."""
        lines = b"".join(b"[%d,%s]\n" % (number, text.encode()) for number, text in outcomes)
        (self._folder / f"{self._run}-{self._segments:06}.jsonl").write(self._newest + lines)
        self._newest += lines
        if len(self._newest) > _SEGMENT_BYTES:
            self._segments, self._newest = self._segments + 1, b""

    def read(self) -> Iterator[tuple[int, Outcome]]:
        """Yields the outcomes. Damaged lines and retryable failures are skipped, so those rows run again."""
        segments = (child for child in self._folder.children() if SEGMENT.fullmatch(child.name))
        for line in (line for each in segments for line in (each.read() or b"").splitlines()):
            with suppress(ValueError, TypeError):
                number, fields = json.loads(line)
                if not (outcome := Outcome(*fields)).may_be_retried:
                    yield number, outcome


class Index:
    """An SQLite index of a job's rows and outcomes. Every run rebuilds it, so it need not survive a crash."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        self._db.executescript("""
            PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
            CREATE TABLE IF NOT EXISTS rows (number INTEGER PRIMARY KEY, place, id, prefix, request, first);
            CREATE TABLE IF NOT EXISTS firsts (digest BLOB PRIMARY KEY, number) WITHOUT ROWID;
            CREATE TABLE IF NOT EXISTS outcomes (number INTEGER PRIMARY KEY, outcome);
            CREATE TABLE IF NOT EXISTS queue (place INTEGER PRIMARY KEY, number INTEGER);
        """)

    def close(self) -> None:
        self._db.close()

    def add_rows(
        self, rows: Iterable[Row], is_repeatable: Callable[[RowRequest], bool]
    ) -> tuple[int, int]:
        """Returns the number of rows, and how many of them have a valid request.

        A row's `first` is the earliest row that must get the same answer, which is usually the row itself.
        """
        total = usable = 0
        self._db.execute("BEGIN")
        for total, row in enumerate(rows, 1):
            prefix, request, first = None, None, total
            if isinstance(row.request, RowRequest):
                usable, encoded = usable + 1, json.dumps(row.request)
                first = self._first_with(encoded, total) if is_repeatable(row.request) else total
                if first == total:
                    prefix, request = row.request.prefix_key(), encoded
            else:
                outcome = Outcome.of(row.request).encode()
                self._db.execute("INSERT INTO outcomes VALUES (?, ?)", (total, outcome))
            values = total, row.place, row.id, prefix, request, first
            self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)
        self._db.execute("COMMIT")
        return total, usable

    def _first_with(self, request: str, number: int) -> int:
        digest = hashlib.blake2b(request.encode(), digest_size=16).digest()
        if self._db.execute(
            "INSERT OR IGNORE INTO firsts VALUES (?, ?)", (digest, number)
        ).rowcount:
            return number
        return int(
            self._db.execute("SELECT number FROM firsts WHERE digest = ?", (digest,)).fetchone()[0]
        )

    def refuse_repeated_ids(self) -> None:
        repeats = self._db.execute(
            "SELECT found.id, a.place, b.place FROM (SELECT id, min(number) AS one, max(number) AS other "
            "FROM rows WHERE id IS NOT NULL GROUP BY id HAVING count(*) > 1 ORDER BY 2 LIMIT ?) AS found "
            "JOIN rows AS a ON a.number = one JOIN rows AS b ON b.number = other",
            (_SHOWN_REPEATS,),
        ).fetchall()
        if repeats:
            listed = "; ".join(
                f"{name!r:.60} on {first} and {last}" for name, first, last in repeats
            )
            raise MercuryError(
                f"ids are repeated: {listed}. --keep-column reads a column as plain data"
            )

    def add_outcomes(self, outcomes: Iterable[tuple[int, str]]) -> None:
        """Stores the outcomes. A row that already has one keeps it."""
        self._db.execute("BEGIN")
        self._db.executemany("INSERT OR IGNORE INTO outcomes VALUES (?, ?)", outcomes)
        self._db.execute("COMMIT")

    def would_complete(self, numbers: Iterable[int]) -> bool:
        """Whether no row would be missing if these had outcomes."""
        missing = self._db.execute(f"SELECT number FROM rows WHERE {_IS_MISSING}")
        return {number for (number,) in missing} <= set(numbers)

    def queue_missing(self) -> int:
        """Queues the rows that have no outcome, with shared prefixes together, and returns their number."""
        return self._db.execute(
            f"INSERT INTO queue (number) SELECT number FROM rows WHERE {_IS_MISSING} ORDER BY prefix, number"
        ).rowcount

    def missing(self, start: int, end: int) -> list[tuple[int, RowRequest]]:
        """Returns the rows of the shard `queue[start:end]` that still have no outcome."""
        found = self._db.execute(
            "SELECT number, request FROM queue JOIN rows USING (number) WHERE queue.place > ? "
            "AND queue.place <= ? AND number NOT IN (SELECT number FROM outcomes) ORDER BY queue.place",
            (start, end),
        )
        return [(number, RowRequest(*json.loads(request))) for number, request in found]

    def first_requests(self, count: int) -> list[RowRequest]:
        found = self._db.execute(
            "SELECT request FROM rows WHERE request NOT NULL ORDER BY number LIMIT ?", (count,)
        )
        return [RowRequest(*json.loads(request)) for (request,) in found]

    def has_outcome(self, number: int) -> bool:
        found = self._db.execute("SELECT 1 FROM outcomes WHERE number = ?", (number,))
        return found.fetchone() is not None

    def outcomes(self) -> Iterator[tuple[Outcome, bool]]:
        """Yields the outcomes in the input's order, each with whether its row was in this run's queue."""
        self._db.execute("CREATE INDEX IF NOT EXISTS queued ON queue (number)")
        found = self._db.execute(
            "SELECT number, own.outcome, (SELECT outcome FROM outcomes WHERE number = first AND own.outcome "
            "IS NULL), EXISTS (SELECT 1 FROM queue WHERE queue.number = rows.number) "
            "FROM rows LEFT JOIN outcomes AS own USING (number) ORDER BY number"
        )
        for number, own, shared, is_new in found:
            outcome = Outcome.decode(own or shared)
            if not own and "id" in outcome.body:
                outcome.body["id"] += f"{number:x}"
            yield outcome, bool(is_new)
