"""Notices when a file changes while a back end computes from a mapping of it.

The replicas on a machine share a build's pages, so a write to the file changes their weights at once, and a
read past a truncated file's end raises SIGBUS.
"""

import ctypes
import logging
import mmap
import os
import signal
import threading
import weakref
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from mercury_engines.checksums import checksum, crc32_of
from mercury_engines.errors import MercuryError

logger = logging.getLogger(__name__)

_MAP_FIXED, _MAP_FAILED = 0x10, -1
_SIGACTION_BYTES = 256  # More than a `struct sigaction` takes.


class _File:
    """A file that stays open, so that it may be deleted or replaced by a rename without harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.verified = self.stamp()
        self.crc = checksum(path)
        self.was_unmapped = False
        _open_files.add(self)

    def stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @property
    def is_suspect(self) -> bool:
        return self.was_unmapped or self.stamp() != self.verified

    def verify(self) -> bool:
        """Returns whether its bytes are as they were, as they are after a `touch` or a `chown`."""
        stamp = self.stamp()
        is_whole = not self.was_unmapped and stamp[0] == self.verified[0]
        if not is_whole or crc32_of(self.descriptor) != self.crc:
            return False
        self.verified = stamp
        return True

    def map_zeros(self, libc: ctypes.CDLL) -> int:
        """Replaces this process's mappings of the file by zeros, and returns how many it replaced."""
        self.was_unmapped = True
        try:
            name = os.fsencode(os.readlink(f"/proc/self/fd/{self.descriptor}"))
            lines = Path("/proc/self/maps").read_bytes().splitlines()
        except OSError:  # If the handler raised, the read would fault again for ever.
            return 0
        ranges = [line.split()[0].split(b"-") for line in lines if line.endswith(b" " + name)]
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        results = [
            libc.mmap(*map(ctypes.c_int64, (start, end - start, mmap.PROT_READ, flags, -1, 0)))
            for start, end in ((int(low, 16), int(high, 16)) for low, high in ranges)
        ]
        return len(results) - results.count(_MAP_FAILED)


_open_files: weakref.WeakSet[_File] = weakref.WeakSet()


class MappedFiles:
    """Watches the files of a build. While they do not change, a check costs one `fstat` of each."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = [_File(path) for path in paths]
        self._lock = threading.Lock()
        self._damage: str | None = None
        _survive_truncation()

    @property
    def seem_intact(self) -> bool:
        """Never waits. If a file may have changed, it is read in the background, for a later call to report."""
        if not (self._damage or self._lock.locked()) and any(f.is_suspect for f in self._files):
            threading.Thread(target=self._verify, name="verifying", daemon=True).start()
        return self._damage is None

    def require_intact(self) -> None:
        """Raises unless all that was computed so far came from the files as they were opened."""
        self._verify()
        if self._damage:
            raise MercuryError(self._damage)

    def _verify(self) -> None:
        with self._lock:
            for file in self._files:
                if not self._damage and file.is_suspect and not file.verify():
                    self._damage = (
                        f"{file.path} was written to while in use, so this model answers no more; "
                        "start it again, and it is rebuilt"
                    )
                    logger.error(self._damage)


@cache
def _survive_truncation() -> object:
    """Installs a handler of SIGBUS, and returns it to keep it alive.

    Python's own handlers run too late, since the faulting read is repeated first. This one runs at once, on the
    thread that was reading weights. It lets the pass finish on zeros, and `require_intact` then rejects it.
    No check before a pass could do that, since a busy replica is nearly always in one. The handler needs the
    GIL, so a back end must release that while its threads read the weights.
    """
    libc, previous = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGACTION_BYTES)
    lock, forgiven = threading.Lock(), set[int]()

    def handle(number: int) -> None:
        with lock:
            thread = threading.get_native_id()
            changed = [file for file in _open_files if file.is_suspect]
            if sum(file.map_zeros(libc) for file in changed):
                forgiven.clear()
            elif not changed or thread in forgiven:  # The cause is something else.
                libc.sigaction(number, previous, None)
                signal.raise_signal(number)
            # Threads fault together, and all but the first find the mappings already replaced.
            forgiven.add(thread)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    libc.sigaction(signal.SIGBUS, None, previous)
    libc.signal(signal.SIGBUS, handler)
    return handler
