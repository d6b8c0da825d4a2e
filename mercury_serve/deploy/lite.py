"""Serves `--lite`: the gateway and its async engines in one process, under uvicorn and without Ray."""

import asyncio
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import uvicorn
from starlette.types import Message, Receive, Scope, Send

from mercury_serve.config import Settings
from mercury_serve.deploy.process import drain_on_signal, listen
from mercury_serve.deploy.tls import follow_renewals, server_context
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
    settings = models[0]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_or_close(message: Message) -> None:
            if message["type"] == "http.response.start" and not api.in_flight.accepting:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        await api.app(scope, receive, send_or_close)

    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=90,
        timeout_graceful_shutdown=2,
    )
    config.load()
    config.ssl = tls = server_context(settings)
    listen(listener)
    server = _Server(config)

    async def reconfigure(changed: Sequence[Settings]) -> None:
        api.reconfigure(changed)

    async def drain(seconds: float) -> None:
        # A Service does not move the connections that clients keep open, so each may make a last request.
        clients = [getattr(each, "client", None) for each in server.server_state.connections]
        await api.drain(seconds, set(filter(None, clients)) if seconds else ())

    async def stop_on_signal() -> None:
        renewing = [follow_renewals(tls, settings)] if tls else []
        following = list(map(asyncio.ensure_future, [follow(models, reconfigure), *renewing]))
        await drain_on_signal(drain, settings.drain_seconds, on_ready)
        for task in following:
            task.cancel()
        server.should_exit = True

    async def run() -> None:
        await asyncio.gather(server.serve([listener]), stop_on_signal())

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())
