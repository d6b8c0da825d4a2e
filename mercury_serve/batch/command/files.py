"""Files on a disk or in an object store, and the lock that keeps two runs off one output."""

import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from posixpath import normpath
from typing import Any, NamedTuple

import fsspec
import pyarrow
from filelock import FileLock, Timeout
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

from mercury_engines import MercuryError

_ARROW_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "file")
_LARGEST_MOVE = 5 * 2**30  # In bytes. S3 copies no larger object in one request.


@dataclass(frozen=True)
class StoragePath:
    """A path on a local disk or in an object store, with the Arrow file system that serves it."""

    system: Any
    path: str

    @classmethod
    def of(cls, name: str) -> "StoragePath":
        """Parses a path or a URI. Arrow has the large clouds built in, and other schemes go to fsspec."""
        scheme, is_uri, _ = name.partition("://")
        name = name.rstrip("/") or name
        if not is_uri:
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(name)))
        try:
            if scheme in _ARROW_SCHEMES:
                return cls(*fs.FileSystem.from_uri(name))
            system, path = fsspec.url_to_fs(name)
        except (ValueError, ImportError, OSError, pyarrow.ArrowException) as error:
            raise MercuryError(f"cannot use a path that starts with {scheme}://: {error}") from None
        if isinstance(system, LocalFileSystem):
            return cls.of(path)
        return cls(fs.PyFileSystem(fs.FSSpecHandler(system)), path)

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(self.system, f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def suffix(self) -> str:
        return Path(self.path).suffix.lower()

    @property
    def size(self) -> int | None:
        """The size in bytes, or None if there is no such file."""
        size: int | None = self.system.get_file_info(self.path).size
        return size

    @property
    def is_folder(self) -> bool:
        return bool(self.system.get_file_info(self.path).type == fs.FileType.Directory)

    def open(self) -> Any:
        if self.is_local:  # Unlike Arrow, Python's `open` can also read a pipe.
            return open(self.path, "rb")
        return self.system.open_input_stream(self.path, compression=None)

    def read(self) -> bytes | None:
        try:
            with self.open() as file:
                return bytes(file.read())
        except FileNotFoundError:
            return None

    def write(self, data: bytes) -> None:
        """Replaces a small file atomically."""
        if not self.is_local:  # A small upload is one request.
            with self.creating() as file:
                file.write(data)
            return
        with self.unfinished() as temporary:
            with temporary.creating() as file:
                file.write(data)
            temporary.move_to(self)

    @contextmanager
    def unfinished(self) -> Iterator["StoragePath"]:
        """Yields an unused name beside this one, and afterwards removes any file that is left there."""
        temporary = StoragePath(self.system, f"{self.path}.{uuid.uuid4().hex[:8]}.partial")
        try:
            yield temporary
        finally:
            temporary.remove()

    @contextmanager
    def creating(self) -> Iterator[Any]:
        """Yields the file, open for writing. After an error, even a store keeps what was written so far."""
        if not self.is_local:
            with self.system.open_output_stream(self.path, compression=None) as upload:
                yield upload
            return
        with open(self.path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def move_to(self, target: "StoragePath") -> None:
        """Replaces `target` with this file. A file that its store cannot move is copied."""
        if self.is_local or (self.size or 0) <= _LARGEST_MOVE:
            with suppress(NotImplementedError):
                self.system.move(self.path, target.path)
                return
        with self.open() as source, target.creating() as copy:
            shutil.copyfileobj(source, copy)

    def lies_in(self, other: "StoragePath") -> bool:
        """Whether this is `other` or is below it, under any spelling and through any link."""
        if not (self.is_local and other.is_local):
            return f"{normpath(self.path)}/".startswith(f"{normpath(other.path)}/")
        real, outer = Path(os.path.realpath(self.path)), Path(os.path.realpath(other.path))
        if not outer.exists():
            return real.is_relative_to(outer)
        places = (real, *real.parents, *Path(self.path).parents)
        return any(place.exists() and place.samefile(outer) for place in places)

    def make_folder(self) -> None:
        self.system.create_dir(self.path)

    def children(self) -> list["StoragePath"]:
        found = self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return [StoragePath(self.system, path) for path in sorted(info.path for info in found)]

    def files_below(self) -> list["StoragePath"]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=True)
        paths = (info.path for info in self.system.get_file_info(selector) if info.is_file)
        return [StoragePath(self.system, path) for path in sorted(paths)]

    def remove(self) -> None:
        """Removes a file, and never a folder."""
        with suppress(OSError):
            self.system.delete_file(self.path)

    def remove_named(self, names: re.Pattern[str]) -> None:
        """Removes this folder's files that have such a name, and then the folder if nothing else is in it."""
        if self.is_local and os.path.islink(self.path):
            return
        for child in self.children():
            if names.fullmatch(child.name):
                child.remove()
        if not self.children():
            with suppress(OSError):
                self.system.delete_dir(self.path)


RENEW_SECONDS = 5.0
_SILENT_RENEWALS = 4  # A lease that misses this many renewals may be taken over.


class Lock(NamedTuple):
    """Both functions raise if another run has taken the lock over."""

    check: Callable[[], None]
    """Answers at once, from the last renewal."""
    confirm: Callable[[], None]
    """Asks the store. It precedes every write that could harm the other run."""


@contextmanager
def lock_output(folder: StoragePath, output: StoragePath) -> Iterator[Lock]:
    taken = MercuryError(f"another run is writing {output}; wait for it, or stop it first")
    if not folder.is_local:
        with _leased(folder / "lock", taken) as leased:
            yield leased
        return
    try:
        held = FileLock((folder / "lock").path).acquire(blocking=False)  # Even a kill releases it.
    except Timeout:
        raise taken from None
    with held:
        yield Lock(lambda: None, lambda: None)


@contextmanager
def _leased(lease: StoragePath, taken: MercuryError) -> Iterator[Lock]:
    """Acts as a lock on an object store. The holder keeps rewriting the file, so clocks need not agree."""
    name, stopped, lost = uuid.uuid4().hex.encode(), threading.Event(), threading.Event()
    # Not every store replaces a file atomically. An empty lease may be one that is being renewed, and this
    # run must not read its own while it renews it.
    turn = threading.RLock()
    if (seen := lease.read()) is not None:
        for _ in range(_SILENT_RENEWALS):
            time.sleep(RENEW_SECONDS)
            if lease.read() not in (seen, None):
                raise taken
    lease.write(name)
    time.sleep(RENEW_SECONDS / 3)  # If two runs start together, the later writer wins.

    def check() -> None:
        if lost.is_set():
            raise taken

    def is_ours() -> bool:
        with turn:
            return (lease.read() or b"").startswith(name)

    def confirm() -> None:
        if lost.is_set() or not is_ours():
            raise taken

    def renew() -> None:
        for beat in count():
            if stopped.wait(RENEW_SECONDS):
                return
            with suppress(OSError), turn:
                if not is_ours():
                    lost.set()
                    return
                lease.write(b"%s %d" % (name, beat))

    confirm()
    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield Lock(check, confirm)
    finally:
        stopped.set()
        renewing.join()
        with suppress(OSError):
            if is_ours():
                lease.remove()
