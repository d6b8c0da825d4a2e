"""Keeps long work in Python from starving the threads that share its process."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_USUAL_SECONDS, _BRIEF_SECONDS = sys.getswitchinterval(), 0.0001
_lock, _at_work = threading.Lock(), set[int]()


@contextmanager
def sharing_the_gil() -> Iterator[None]:
    """A replica or an event loop gives the GIL up many times a step, and would wait 5 ms for it each time."""
    with _lock:
        _at_work.add(threading.get_ident())
        sys.setswitchinterval(_BRIEF_SECONDS)
    try:
        yield
    finally:
        with _lock:
            _at_work.discard(threading.get_ident())
            sys.setswitchinterval(_BRIEF_SECONDS if _at_work else _USUAL_SECONDS)
