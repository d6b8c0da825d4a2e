"""Keeps a process's start short, and what it leaves in memory small."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_ARENA_MAX = -8
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def lean_start() -> Iterator[None]:
    """Imports make many objects and little garbage. And glibc keeps freed memory, apart for each thread."""
    _glibc("mallopt", _M_ARENA_MAX, 1)
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
    gc.freeze()
    _glibc("malloc_trim", 0)


def _glibc(function: str, *arguments: int) -> None:
    with suppress(AttributeError):  # Another C library.
        getattr(ctypes.CDLL(None), function)(*arguments)
