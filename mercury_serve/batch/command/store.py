"""A batch job's state: its manifest and journal in `OUT.mercury/`, and each run's scratch index."""

import hashlib
import json
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.files import require_version
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.rows import Outcome, Row, RowRequest

FORMAT_VERSION = 2
_SEGMENT_BYTES = 256 * 1024
_SHOWN_REPEATS = 5


@dataclass(kw_only=True)
class Manifest:
    """The contents of `job.json`. The field names are part of the stored format."""

    id: str
    identity: dict[str, Any]
    """Everything that the answers depend on."""
    summary: dict[str, Any] | None = None
    """This and `output_bytes` are set once the output is in place."""
    output_bytes: int | None = None
    may_retry: bool = False
    """Some rows failed through the server's fault, so the journal is kept for another run."""
    is_from_version_1: bool = False
    """A job that began in format version 1 keeps that version's rules for reading its input."""

    @classmethod
    def new(cls, identity: dict[str, Any]) -> "Manifest":
        return cls(id=uuid.uuid4().hex, identity=identity)

    @classmethod
    def read(cls, folder: StoragePath) -> "Manifest | None":
        file = folder / "job.json"
        if (data := file.read()) is None:
            return None
        try:
            fields = json.loads(data)
            if fields.get("format_version") == 1:
                fields["identity"].pop("min_quality", None)  # It may now change between runs.
                fields.update(format_version=FORMAT_VERSION, is_from_version_1=True)
            require_version(fields, FORMAT_VERSION, Path(file.path))
            del fields["format_version"]
            return cls(**fields)
        except (ValueError, TypeError, AttributeError, KeyError):
            raise MercuryError(f"{file} is damaged") from None

    def write(self, folder: StoragePath) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / "job.json").write(json.dumps(fields, indent=2).encode())

    def differences(self, identity: dict[str, Any]) -> list[str]:
        """Returns the names of the changed settings. One that an earlier release lacked counts as unset."""
        names = self.identity.keys() | identity.keys()
        return sorted(name for name in names if self.identity.get(name) != identity.get(name))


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

    def read(self) -> Iterator[tuple[int, str]]:
        """Yields the outcomes. Damaged lines and retryable failures are skipped, so those rows run again."""
        for segment in self._folder.children():
            for line in (segment.read() or b"").splitlines() if segment.suffix == ".jsonl" else ():
                try:
                    number, fields = json.loads(line)
                    if not (outcome := Outcome(*fields)).may_be_retried:
                        yield number, outcome.encode()
                except (ValueError, TypeError):
                    continue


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
            prefix, encoded, first = None, None, total
            if isinstance(row.request, RowRequest):
                usable, encoded = usable + 1, json.dumps(row.request)
                first = self._first_with(encoded, total) if is_repeatable(row.request) else total
                prefix, encoded = (
                    (row.request.prefix_key(), encoded) if first == total else (None, None)
                )
            else:
                outcome = Outcome.of(row.request).encode()
                self._db.execute("INSERT INTO outcomes VALUES (?, ?)", (total, outcome))
            values = total, row.place, row.id, prefix, encoded, first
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

    def queue_missing(self) -> int:
        """Queues the rows that have no outcome, with shared prefixes together, and returns their number."""
        return self._db.execute(
            "INSERT INTO queue (number) SELECT number FROM rows "
            "WHERE number = first AND number NOT IN (SELECT number FROM outcomes) ORDER BY prefix, number"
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
