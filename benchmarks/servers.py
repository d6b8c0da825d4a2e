"""Starts the servers that benchmarks load, on loopback."""

import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, NamedTuple

import httpx
import psutil

from mercury_serve.deploy.process import free_port

MERCURY = [sys.executable, "-m", "mercury_serve"]
_SETTLING_SECONDS = 0.5  # For a server that was paused until now to catch up on its timers.


class Server(NamedTuple):
    url: str
    process: psutil.Process


def serving(*flags: str) -> AbstractContextManager[Server]:
    return running([*MERCURY, "serve", *flags])


@contextmanager
def running(command: Sequence[str], log: IO[str] | None = None) -> Iterator[Server]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with psutil.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process:
        try:
            while not _is_ready(url):
                if process.poll() is not None:
                    raise RuntimeError(f"this ended while starting: {' '.join(command)}")
                time.sleep(0.5)
            yield Server(url, process)
        finally:
            if process.poll() is None:
                process.terminate()


@contextmanager
def paused(servers: Iterable[Server]) -> Iterator[None]:
    """Even an idle Ray takes a share of the cores."""
    members = [member for server in servers for member in family(server.process)]

    def tell(number: signal.Signals) -> None:
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    try:
        tell(signal.SIGSTOP)
        time.sleep(_SETTLING_SECONDS)
        yield
    finally:
        tell(signal.SIGCONT)


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def held_bytes(process: psutil.Process) -> int:
    """Counts what the processes share only once, but in full, even if another server maps it too."""
    total = process.memory_info().rss
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += child.memory_full_info().uss
    return int(total)


def _is_ready(url: str) -> bool:
    try:
        # Not every peer has a route for its health.
        health, models = (httpx.get(url + route).status_code for route in ("/health", "/v1/models"))
        return health in (200, 404) and models in (200, 401)
    except httpx.TransportError:
        return False
