"""The database of files, jobs and responses: SQLite, or PostgreSQL for gateways on several machines."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Engine,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    create_engine,
    event,
    func,
    make_url,
    select,
)
from sqlalchemy.exc import ArgumentError, DatabaseError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.schema import CreateColumn

from mercury_engines import MercuryError
from mercury_serve.protocol.errors import ApiError

FORMAT_VERSION = 2
_CREATION_LOCK = 0x6D657263

_tables = MetaData()
versions = Table("mercury_version", _tables, Column("format_version", Integer, nullable=False))
owners = Table(
    "mercury_owners",
    _tables,
    Column("id", String(64), primary_key=True),
    Column("tenant", String(64), nullable=False, index=True),
    Column("address", Text, nullable=False),  # The server that last served this tenant.
    Column("digests", JSON, nullable=False),  # The digests of the tenant's keys on that server.
)
files = Table(
    "mercury_files",
    _tables,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False, index=True),
    Column("created", Double, nullable=False),
    Column("expires", Double, index=True),
    Column("filename", Text, nullable=False),
    Column("purpose", String(32), nullable=False),
    Column("bytes", BigInteger),  # Null hides a file that is incomplete or deleted.
)
chunks = Table(
    "mercury_chunks",
    _tables,
    Column("file", String(64), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
jobs = Table(
    "mercury_jobs",
    _tables,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False, index=True),
    Column("created", Double, nullable=False),
    Column("expires", Double, nullable=False),
    Column("status", String(16), nullable=False, index=True),
    Column("models", JSON, nullable=False),  # The models that its owner could use at creation.
    Column("output_seconds", Integer),
    Column("fields", JSON, nullable=False),  # The rest of OpenAI's batch object.
    Column("is_staged", Boolean, nullable=False, default=False),
    *(
        Column(name, BigInteger, nullable=False, default=0)
        for name in (
            "total",
            "completed",
            "failed",
            "input_tokens",
            "cached_tokens",
            "output_tokens",
            "reasoning_tokens",
        )
    ),
    Column("holder", String(64)),
    Column("held_until", Double, nullable=False, default=0.0),
    Column("key_name", String(64)),  # The key that created the job.
    Column("losses", Integer, nullable=False, server_default="0"),  # Consecutive holders that died.
)
rows = Table(
    "mercury_rows",
    _tables,
    Column("job", String(64), primary_key=True),
    Column("line", Integer, primary_key=True),
    Column("custom_id", Text),
    Column("place", String(48), nullable=False),  # The sort key that gives the order of work.
    Column("request", Text),
    Column("outcome", Text),
    Index("mercury_rows_in_order", "job", "place"),
)
responses = Table(
    "mercury_responses",
    _tables,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False),
    Column("expires", Double, nullable=False, index=True),
    Column(
        "content", Text, nullable=False
    ),  # JSON: the items that the model was given, and the response.
)


def database_time(connection: Connection) -> float:
    """Returns the time on the one clock that all of a store's gateways share."""
    if connection.dialect.name == "sqlite":  # Its gateways are on one machine.
        return time.time()
    return float(
        connection.execute(select(func.extract("epoch", func.clock_timestamp()))).scalar_one()
    )


class Store:
    """The database connection. Its methods block. An SQLite file is created only when there is data to keep."""

    def __init__(self, url: str) -> None:
        try:
            self._url = make_url(url.replace("postgres://", "postgresql://", 1))
        except (ArgumentError, ValueError):
            raise MercuryError("batch_store is not a valid URL") from None
        if (backend := self._url.get_backend_name()) not in ("sqlite", "postgresql"):
            raise MercuryError(
                "batch_store must be a path, or a URL that starts with postgresql://"
            )
        self._path = Path(self._url.database or "") if backend == "sqlite" else None
        self._engine: Engine | None = None
        self._opening = threading.Lock()

    @property
    def exists(self) -> bool:
        return self._path is None or os.path.exists(self._path)

    def check(self) -> None:
        """Raises at start-up any error that the first request would otherwise meet."""
        try:
            if self.exists:
                self._open()
        except (OSError, DatabaseError) as error:
            cause = str(getattr(error, "orig", error)).splitlines()[0]
            raise MercuryError(f"cannot open batch_store: {cause}") from None

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[Connection]:
        try:
            with (
                self._open().connect().execution_options(writes=writes) as connection,
                connection.begin(),
            ):
                yield connection
        except (OSError, OperationalError, PoolTimeout) as error:
            cause = str(getattr(error, "orig", error))
            if "disk is full" in cause or "No space left" in cause:
                message = "the disk that holds files and jobs is full"
                raise ApiError(507, message, "storage_full") from error
            message = "the store of files and jobs cannot be reached; retry"
            raise ApiError(503, message, "storage_unavailable") from error

    def _open(self) -> Engine:
        with self._opening:
            if self._engine is None:
                engine = self._sqlite(self._path) if self._path else self._postgres()
                self._migrate(engine)
                self._engine = engine
            return self._engine

    def _sqlite(self, path: Path) -> Engine:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)  # The file holds every caller's prompts.
        engine = create_engine(
            self._url, connect_args={"timeout": 60, "isolation_level": None}, hide_parameters=True
        )

        @event.listens_for(engine, "connect")
        def configure(connection: Any, record: Any) -> None:
            connection.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL")

        @event.listens_for(engine, "begin")
        def begin(connection: Connection) -> None:
            # Lock at the start: upgrading a read to a write fails at once if another has written since.
            writes = connection.get_execution_options().get("writes", True)
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

        return engine

    def _postgres(self) -> Engine:
        try:
            url = self._url.set(drivername="postgresql+psycopg")
            return create_engine(url, pool_pre_ping=True, hide_parameters=True)
        except ImportError:
            raise MercuryError(
                "a PostgreSQL batch_store needs the extra `postgres`, or pip install 'psycopg[binary]'"
            ) from None

    def _migrate(self, engine: Engine) -> None:
        with engine.begin() as connection:
            if self._path is None:  # Gateways start together, and only one may create the tables.
                connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK)))
            versions.create(connection, checkfirst=True)
            found = connection.scalar(select(versions.c.format_version))
            if found is None:
                _tables.create_all(connection)
                connection.execute(versions.insert().values(format_version=FORMAT_VERSION))
            elif found == 1:
                owners.create(connection)
                for column in (jobs.c.key_name, jobs.c.losses):
                    definition = CreateColumn(column).compile(connection)
                    connection.exec_driver_sql(f"ALTER TABLE {jobs.name} ADD COLUMN {definition}")
                connection.execute(versions.update().values(format_version=FORMAT_VERSION))
            elif found != FORMAT_VERSION:
                raise MercuryError(
                    f"batch_store has format version {found}, "
                    f"and this release reads version {FORMAT_VERSION}; upgrade mercury-serve"
                )
            responses.create(connection, checkfirst=True)  # A release without it can ignore it.
