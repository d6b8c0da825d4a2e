"""Uploaded and generated files, stored in the database in chunks. A file's name is never used as a path."""

import io
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, Select, Table, or_, select, tuple_

from mercury_serve.protocol.body import Json
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.queries import invalid_value
from mercury_serve.store.database import Store
from mercury_serve.store.tables import chunks, files

CHUNK_BYTES = 2**20
_ABANDONED_SECONDS = 6 * 3600
_CURSOR_SECONDS = 24 * 3600


class UploadStore:
    """Writes, reads, lists and expires each owner's files. The methods block on the database."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(
        self, owner: str, filename: str, purpose: str, content: Iterable[bytes], seconds: int | None
    ) -> Json:
        file_id, size = self.write(owner, filename, purpose, content)
        with self._store.transaction() as connection:
            self.publish(connection, file_id, size, seconds)
        return self.get(owner, file_id)

    def write(
        self, owner: str, filename: str, purpose: str, content: Iterable[bytes]
    ) -> tuple[str, int]:
        """Stores a hidden file and returns its id and size. The file expires unless `publish` is called."""
        file_id, size, now = f"file-{uuid.uuid4().hex}", 0, time.time()
        with self._store.transaction() as connection:
            connection.execute(
                files.insert().values(
                    id=file_id,
                    owner=owner,
                    created=now,
                    expires=now + _ABANDONED_SECONDS,
                    filename=filename,
                    purpose=purpose,
                )
            )
        try:
            for number, data in enumerate(_in_chunks(content)):
                insert = chunks.insert().values(file=file_id, number=number, data=data)
                with self._store.transaction() as connection:
                    connection.execute(insert)
                size += len(data)
        except BaseException:
            with suppress(ApiError):
                self.discard(file_id)
            raise
        return file_id, size

    def publish(self, connection: Connection, file_id: str, size: int, seconds: int | None) -> None:
        """Makes a written file visible. It expires `seconds` after its creation, or never if that is None."""
        expires = files.c.created + seconds if seconds else None
        update = files.update().where(files.c.id == file_id)
        connection.execute(update.values(bytes=size, expires=expires))

    def get(self, owner: str, file_id: str, param: str | None = None) -> Json:
        query = _visible(owner).where(files.c.id == file_id)
        if file_id.isprintable() and (found := self._store.read(query)):
            return _as_openai(found[0])
        raise ApiError(404, f"there is no file {file_id[:80]!r}", "file_not_found", param)

    def list(
        self, owner: str, purpose: str | None, after: str | None, limit: int, newest_first: bool
    ) -> Json:
        query = _visible(owner).where(*([files.c.purpose == purpose] if purpose else []))
        found, has_more = page(self._store, files, owner, query, after, limit, newest_first)
        return listing([_as_openai(each) for each in found], has_more)

    def content(self, file_id: str, size: int) -> Iterator[bytes]:
        number = 0
        while size > 0:
            query = select(chunks.c.data).where(chunks.c.file == file_id, chunks.c.number == number)
            if not (found := self._store.read(query)):
                message = "the file was deleted while it was being read"
                raise ApiError(404, message, "file_not_found")
            yield (data := found[0].data)
            number, size = number + 1, size - len(data)

    def open(self, file_id: str, size: int) -> "io.BufferedReader[Any]":
        return io.BufferedReader(_Reader(self.content(file_id, size)))

    def discard(self, file_id: str) -> None:
        """Deletes a file's content. Its row is kept for a day, because a listing's cursor may name it."""
        with self._store.transaction() as connection:
            connection.execute(chunks.delete().where(chunks.c.file == file_id))
            gone = {"bytes": None, "filename": "", "expires": time.time() + _CURSOR_SECONDS}
            connection.execute(files.update().where(files.c.id == file_id).values(gone))

    def sweep(self) -> None:
        """Discards expired files, and removes the rows of those that were discarded a day ago."""
        is_over = files.c.expires < time.time()
        with self._store.transaction() as connection:
            connection.execute(files.delete().where(is_over, files.c.filename == ""))
            expired = connection.scalars(select(files.c.id).where(is_over)).all()
        for file_id in expired:
            self.discard(file_id)


def page(
    store: Store,
    table: Table,
    owner: str,
    query: "Select[Any]",
    after: str | None,
    limit: int,
    newest_first: bool,
) -> tuple[Sequence[Any], bool]:
    """Returns a page, and whether more follow. `after` must be the owner's, or it would reveal others' ids."""
    if not store.exists:
        return [], False
    order = table.c.created, table.c.id
    if after:
        named = select(*order).where(table.c.owner == owner, table.c.id == after)
        if not (after.isprintable() and (last := store.read(named))):
            raise invalid_value("after must be the id of an item of this list", "after")
        cursor = tuple_(*last[0])
        query = query.where(tuple_(*order) < cursor if newest_first else tuple_(*order) > cursor)
    ordered = query.order_by(*(column.desc() if newest_first else column for column in order))
    found = store.read(ordered.limit(limit + 1))
    return found[:limit], len(found) > limit


def listing(data: list[Json], has_more: bool) -> Json:
    first, last = (data[at]["id"] if data else None for at in (0, -1))
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }


def _visible(owner: str) -> "Select[Any]":
    is_current = or_(files.c.expires.is_(None), files.c.expires > time.time())
    return select(files).where(files.c.owner == owner, files.c.bytes.is_not(None), is_current)


def _as_openai(file: Any) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": int(file.created),
        "expires_at": file.expires and int(file.expires),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def _in_chunks(content: Iterable[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for data in content:
        buffer += data
        if len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    if buffer:
        yield bytes(buffer)


class _Reader(io.RawIOBase):
    def __init__(self, content: Iterator[bytes]) -> None:
        self._content, self._rest = content, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._content, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
