"""Keeps two runs off one output."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from filelock import FileLock, Timeout

from mercury_engines import MercuryError
from mercury_serve.batch.command.places import Place

RENEW_SECONDS = 5.0
_SILENT_RENEWALS = 4


@contextmanager
def excluding(folder: Place, output: Place) -> Iterator[Callable[[], None]]:
    """Yields a check that raises if the output has since been taken by another run."""
    taken = MercuryError(f"another run is writing {output}; wait for it, or stop it first")
    if not folder.is_local:
        with _leased(folder / "lock", taken) as check:
            yield check
        return
    lock = FileLock((folder / "lock").path, blocking=False)  # The system frees it however we end.
    try:
        lock.acquire()
    except Timeout:
        raise taken from None
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _leased(lease: Place, taken: MercuryError) -> Iterator[Callable[[], None]]:
    """An object store has no locks. A holder keeps changing the file, so no clocks need agree."""
    name, stopped, lost = uuid.uuid4().hex.encode(), threading.Event(), threading.Event()
    if seen := lease.read():
        for _ in range(_SILENT_RENEWALS):
            time.sleep(RENEW_SECONDS)
            if lease.read() not in (seen, None):
                raise taken
    lease.write(name)
    time.sleep(RENEW_SECONDS / 3)  # Of two that start together, the later writer wins.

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
