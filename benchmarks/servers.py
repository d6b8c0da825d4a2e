"""Starts the servers that benchmarks load, on loopback."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import httpx
import psutil

from mercury_serve.deploy.host import free_port

MERCURY = [sys.executable, "-m", "mercury_serve"]


class Server(NamedTuple):
    url: str
    start_seconds: float
    process: psutil.Process


def serving(*flags: str) -> AbstractContextManager[Server]:
    return running([*MERCURY, "serve", *flags])


@contextmanager
def running(command: Sequence[str], log: IO[str] | None = None) -> Iterator[Server]:
    port, began = free_port(), time.perf_counter()
    url = f"http://127.0.0.1:{port}"
    with psutil.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process:
        try:
            while not _is_ready(url):
                if process.poll() is not None:
                    raise RuntimeError(f"this ended while starting: {' '.join(command)}")
                time.sleep(0.5)
            yield Server(url, time.perf_counter() - began, process)
        finally:
            if process.poll() is None:
                process.terminate()


def peak_memory(pid: int) -> int:
    """The most resident bytes that a Linux process has had."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def _is_ready(url: str) -> bool:
    try:
        health = httpx.get(f"{url}/health")
        return health.is_success or health.status_code == 404  # Not every peer has the route.
    except httpx.TransportError:
        return False
