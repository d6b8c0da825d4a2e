"""Runs the application on Ray Serve until a signal arrives, and leaves nothing behind."""

import asyncio
import logging
import signal
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from mercury_engines import MercuryError
from mercury_serve.config import Settings
from mercury_serve.deploy.cluster import connect_ray
from mercury_serve.deploy.environment import configure_for_serving
from mercury_serve.deploy.process import STOP_SIGNALS, drain_on_signal
from mercury_serve.reloading import Follow

_APPLICATION = "mercury"
_CUT_SECONDS = 10.0  # After a drain, gateways get this long to cut the requests that remain.


class _Stop(BaseException):
    """Raised in the main thread by a signal that arrives during start-up."""


def serve_on_ray(models: Sequence[Settings], on_ready: Callable[[], None], follow: Follow) -> None:
    settings = models[0]  # The server-wide settings are the same in every model's.
    configure_for_serving()
    with suppress(_Stop), ExitStack() as cleanup:
        _on_signals(_stop)
        try:
            cleanup.enter_context(connect_ray(models))
            if settings.address:
                cleanup.callback(_remove_application)
            _on_signals(_stop)  # Ray installs a SIGTERM handler of its own.
            deploy = _start_serve(settings)
            gateway = deploy(models)

            async def serve() -> None:
                reloading = follow(models, lambda new: asyncio.to_thread(deploy, new))
                following = asyncio.ensure_future(reloading)
                await _serve_until_signal(gateway, settings.drain_seconds, on_ready)
                following.cancel()

            asyncio.run(serve())
        finally:
            _on_signals(signal.SIG_IGN)  # Cleaning up must not be interrupted.


def _stop(number: int, frame: object) -> NoReturn:
    raise _Stop


def _on_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def _start_serve(settings: Settings) -> Callable[[Sequence[Settings]], Any]:
    """Starts Serve and returns a function that deploys models. Later calls only update live settings."""
    import ray
    from ray import serve

    from mercury_serve.deploy.application import build_application

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    quiet = {"log_level": "WARNING"}
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=quiet)
    version = uuid.uuid4().hex

    def deploy(models: Sequence[Settings]) -> Any:
        application = build_application(models, nodes, version=version)
        try:
            return serve.run(application, name=_APPLICATION, logging_config=quiet)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise MercuryError(f"the service did not start: {cause}") from error

    return deploy


async def _serve_until_signal(
    gateway: Any, drain_seconds: float, on_ready: Callable[[], None]
) -> None:
    from ray.exceptions import RayError

    async def drain(seconds: float) -> None:
        with suppress(RayError, TimeoutError):  # A gateway that is gone has nothing to drain.
            async with asyncio.timeout(seconds + _CUT_SECONDS):
                await gateway.broadcast("drain", seconds).results_async(return_exceptions=True)

    await drain_on_signal(drain, drain_seconds, on_ready)


def _remove_application() -> None:
    from ray import serve

    # The handle's event loop has closed by now, which Serve would report as an error.
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    serve.delete(_APPLICATION)
