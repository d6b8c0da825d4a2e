"""Thread pools that tenants take turns in, so that one tenant's slow work delays no other's."""

import asyncio
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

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


class Lane:
    """Threads for one kind of work. A tenant holds at most `share` of them, and its other work waits."""

    def __init__(self, name: str, threads: int, share: int) -> None:
        self._pool, self._share = ThreadPoolExecutor(threads, name), share
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._held: Counter[str] = Counter()

    async def run(self, tenant: str, work: Callable[..., T], *arguments: Any) -> T:
        """Work that is cancelled before it has started never runs."""
        return await asyncio.wrap_future(self.submit(tenant, work, *arguments))

    def submit(self, tenant: str, work: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            call = partial(copy_context().run, work, *arguments)
            self._waiting.setdefault(tenant, deque()).append((future, call))
            self._start_next(tenant)
        return future

    def _start_next(self, tenant: str) -> None:
        if self._waiting[tenant] and self._held[tenant] < self._share:
            self._held[tenant] += 1
            future, call = self._waiting[tenant].popleft()
            self._pool.submit(self._finish, tenant, future, call)

    def _finish(self, tenant: str, future: Future[T], call: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:  # A panic in a Rust library is no `Exception`.
                future.set_exception(error)
        with self._lock:
            self._held[tenant] -= 1
            self._start_next(tenant)


class LongWorkLane(Lane):
    def _finish(self, tenant: str, future: Future[T], call: Callable[[], T]) -> None:
        with sharing_the_gil():
            super()._finish(tenant, future, call)
