"""`--lite`: the gateway and one worker in one process, under uvicorn."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from mercury_serve.api.app import Api
from mercury_serve.deploy.host import STOP_SIGNALS, listen


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port first; we keep answering 503 on it while draining."""
        yield


def serve_lite(
    api: Api, listener: socket.socket, drain_seconds: float, on_ready: Callable[[], None]
) -> None:
    """Serve until a signal. SIGTERM drains first; Ctrl-C, or a second signal, does not wait."""
    config = uvicorn.Config(
        api.app,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=90,
        timeout_graceful_shutdown=2,
    )
    listen(listener)
    server = _Server(config)
    stopping: list[asyncio.Task[None]] = []

    async def stop(seconds: float) -> None:
        await api.traffic.drain(seconds)
        server.should_exit = True

    def on_signal(number: int) -> None:
        patient = number == signal.SIGTERM and not stopping
        stopping.append(asyncio.create_task(stop(drain_seconds if patient else 0)))

    async def run() -> None:
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        on_ready()
        await server.serve([listener])

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())
