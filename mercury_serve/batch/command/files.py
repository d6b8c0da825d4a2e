"""Files on a disk or in an object store, and the lock that keeps two runs off one output."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import fsspec
import pyarrow
from filelock import FileLock, Timeout
from pyarrow import fs

from mercury_engines import MercuryError

_ARROW_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "file")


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
        return cls(fs.PyFileSystem(fs.FSSpecHandler(system)), path)

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(self.system, f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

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
        """Replaces the file atomically."""
        # A small upload is one request, so a failure leaves the old file as it was.
        upload = partial(self.system.open_output_stream, self.path, compression=None)
        with self.writing(self.path) if self.is_local else upload() as file:
            file.write(data)

    @contextmanager
    def writing(self, near: str) -> Iterator[Any]:
        """Yields a file that replaces this one if the block succeeds. On a disk, it starts at `near`."""
        if not self.is_local:
            # An upload appears only when it is closed, and not every store can move a file, or a large one.
            upload = self.system.open_output_stream(self.path, compression=None)
            try:
                with upload:
                    yield upload
            except BaseException:
                self.remove()  # Arrow commits an upload when it is closed, even after an error.
                raise
            return
        temporary = f"{near}.{uuid.uuid4().hex[:8]}.partial"
        try:
            with open(temporary, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            self.system.move(temporary, self.path)
        except BaseException:
            StoragePath(self.system, temporary).remove()
            raise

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
        with suppress(OSError):
            (self.system.delete_dir if self.is_folder else self.system.delete_file)(self.path)


RENEW_SECONDS = 5.0
_SILENT_RENEWALS = 4  # A lease that misses this many renewals may be taken over.


@contextmanager
def lock_output(folder: StoragePath, output: StoragePath) -> Iterator[Callable[[], None]]:
    """Locks an output. Yields a function that raises if another run has since taken the lock over."""
    taken = MercuryError(f"another run is writing {output}; wait for it, or stop it first")
    if not folder.is_local:
        with _leased(folder / "lock", taken) as check:
            yield check
        return
    lock = FileLock((folder / "lock").path, blocking=False)  # Even a kill releases it.
    try:
        lock.acquire()
    except Timeout:
        raise taken from None
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _leased(lease: StoragePath, taken: MercuryError) -> Iterator[Callable[[], None]]:
    """Acts as a lock on an object store. The holder keeps rewriting the file, so clocks need not agree."""
    name, stopped, lost = uuid.uuid4().hex.encode(), threading.Event(), threading.Event()
    if seen := lease.read():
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
        return (lease.read() or b"").startswith(name)

    def renew() -> None:
        for beat in count():
            if stopped.wait(RENEW_SECONDS):
                return
            with suppress(OSError):
                if not is_ours():
                    lost.set()
                    return
                lease.write(b"%s %d" % (name, beat))

    if not is_ours():
        raise taken
    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield check
    finally:
        stopped.set()
        renewing.join()
        with suppress(OSError):
            if is_ours():
                lease.remove()
