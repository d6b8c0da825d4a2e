"""Serves `--lite`: the gateway and its async engines in one process, under uvicorn and without Ray."""

import asyncio
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import uvicorn

from mercury_serve.config import Settings
from mercury_serve.deploy.process import drain_on_signal, listen
from mercury_serve.gateway.app import Api
from mercury_serve.reloading import Follow


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to us. uvicorn would close the port, which must answer 503 during the drain."""
        yield


def serve_lite(
    api: Api,
    models: Sequence[Settings],
    listener: socket.socket,
    on_ready: Callable[[], None],
    follow: Follow,
) -> None:
    config = uvicorn.Config(
        api.app,
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=90,
        timeout_graceful_shutdown=2,
    )
    listen(listener)
    server = _Server(config)

    async def reconfigure(changed: Sequence[Settings]) -> None:
        api.reconfigure(changed)

    async def stop_on_signal() -> None:
        following = asyncio.ensure_future(follow(models, reconfigure))
        await drain_on_signal(api.drain, models[0].drain_seconds, on_ready)
        following.cancel()
        server.should_exit = True

    async def run() -> None:
        await asyncio.gather(server.serve([listener]), stop_on_signal())

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())
