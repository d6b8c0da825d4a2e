"""The database of files, jobs and responses: SQLite, or PostgreSQL for gateways on several machines."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, Executable, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, DatabaseError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from mercury_engines import MercuryError
from mercury_serve.protocol.errors import ApiError
from mercury_serve.store.migrations import is_current, migrate

T = TypeVar("T")

_CONNECT_SECONDS = 10
_SPARE_CONNECTIONS = 25  # Enough that reads go on while every thread that writes waits for a lock.
_THREADS = ThreadPoolExecutor(8, "store")


async def off_loop(work: Callable[..., T], *arguments: Any) -> T:
    """Runs a call that blocks on the database on the store's own threads, where it can delay nothing else."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_THREADS, copy_context().run, work, *arguments)


def unavailable() -> ApiError:
    message = "the store of files, jobs and responses cannot be used; retry"
    return ApiError(503, message, "storage_unavailable")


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
        except (OSError, DatabaseError, PoolTimeout) as error:
            cause = str(getattr(error, "orig", error))
            if "disk is full" in cause or "No space left" in cause:
                message = "the disk that holds files and jobs is full"
                raise ApiError(507, message, "storage_full") from error
            raise unavailable() from error

    def read(self, query: Executable) -> Sequence[Any]:
        """Returns the query's rows. A store that does not exist yet has none, and is not created."""
        if not self.exists:
            return []
        with self.transaction(writes=False) as connection:
            return connection.execute(query).all()

    def _open(self) -> Engine:
        with self._opening:
            if self._engine is None:
                engine = self._sqlite(self._path) if self._path else self._postgres()
                with engine.connect().execution_options(writes=False) as connection:
                    needs_migration = not is_current(connection)
                if needs_migration:
                    with engine.begin() as connection:
                        migrate(connection)
                self._engine = engine
            return self._engine

    def _sqlite(self, path: Path) -> Engine:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)  # The file holds every caller's prompts.
        engine = create_engine(
            self._url,
            connect_args={"timeout": 60, "isolation_level": None},
            hide_parameters=True,
            max_overflow=_SPARE_CONNECTIONS,
        )

        @event.listens_for(engine, "connect")
        def configure(connection: Any, record: Any) -> None:
            # Only a new file takes this setting, and any other would wait for the write lock.
            if not path.stat().st_size:
                connection.execute("PRAGMA auto_vacuum = FULL")
            connection.executescript("PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON")

        @event.listens_for(engine, "begin")
        def begin(connection: Connection) -> None:
            # Lock at the start: upgrading a read to a write fails at once if another has written since.
            writes = connection.get_execution_options().get("writes", True)
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

        return engine

    def _postgres(self) -> Engine:
        try:
            query = {"connect_timeout": str(_CONNECT_SECONDS), **self._url.query}
            url = self._url.set(drivername="postgresql+psycopg", query=query)
            return create_engine(
                url, pool_pre_ping=True, hide_parameters=True, max_overflow=_SPARE_CONNECTIONS
            )
        except ImportError:
            raise MercuryError(
                "a PostgreSQL batch_store needs the extra `postgres`, or pip install 'psycopg[binary]'"
            ) from None
