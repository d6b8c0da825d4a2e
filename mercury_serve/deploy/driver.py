"""Runs the application on Ray Serve until a signal arrives, and leaves nothing behind."""

import asyncio
import logging
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from mercury_engines import MercuryError
from mercury_engines.machine import usable_cores
from mercury_serve.config import Settings
from mercury_serve.deploy.environment import configure_for_cluster, configure_private_ray
from mercury_serve.deploy.janitor import start_janitor
from mercury_serve.deploy.signals import STOP_SIGNALS, drain_on_signal

_APPLICATION = "mercury"
_OBJECT_STORE_BYTES = 80 * 2**20  # Only token ids and text pass through it.
_CUT_SECONDS = 10.0


class _Stop(BaseException):
    """Raised in the main thread by a signal that arrives during start-up."""


def serve_on_ray(models: Sequence[Settings], on_ready: Callable[[], None]) -> None:
    settings = models[0]  # For what they all share.
    with suppress(_Stop), ExitStack() as cleanup:
        _on_signals(_stop)
        try:
            cleanup.enter_context(
                _joined_cluster(settings.address) if settings.address else _private_ray(models)
            )
            _on_signals(_stop)  # Ray installs a SIGTERM handler of its own.
            asyncio.run(_serve_until_signal(_deploy(models), settings.drain_seconds, on_ready))
        finally:
            _on_signals(signal.SIG_IGN)  # Cleaning up must not be interrupted.


def _stop(number: int, frame: object) -> NoReturn:
    raise _Stop


def _on_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def _deploy(models: Sequence[Settings]) -> Any:
    import ray
    from ray import serve

    from mercury_serve.deploy.application import build_application

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    quiet = {"log_level": "WARNING"}
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(http_options={"host": models[0].host, "port": models[0].port}, logging_config=quiet)
    try:
        return serve.run(build_application(models, nodes), name=_APPLICATION, logging_config=quiet)
    except RuntimeError as error:
        raise MercuryError(
            f"the service did not start: {str(error).strip().splitlines()[-1]}"
        ) from error


async def _serve_until_signal(
    gateway: Any, drain_seconds: float, on_ready: Callable[[], None]
) -> None:
    from ray.exceptions import RayError

    async def drain(seconds: float) -> None:
        with suppress(RayError, TimeoutError):  # A gateway that is gone has nothing to drain.
            async with asyncio.timeout(seconds + _CUT_SECONDS):
                await gateway.broadcast("drain", seconds).results_async(return_exceptions=True)

    await drain_on_signal(drain, drain_seconds, on_ready)


@contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    configure_for_cluster()
    import ray
    from ray import serve

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise MercuryError(
            f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}"
        ) from error
    try:
        yield
    finally:
        # The handle's event loop has closed by now, which Serve would report as an error.
        logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
        serve.delete(_APPLICATION)
        ray.shutdown()


@contextmanager
def _private_ray(models: Sequence[Settings]) -> Iterator[None]:
    # Under /tmp whatever TMPDIR says: Ray's socket paths must stay within 107 bytes.
    with tempfile.TemporaryDirectory(
        prefix="mercury-", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        configure_private_ray(Path(folder))
        import ray

        janitor = start_janitor(folder)
        try:
            with _stop_signals_blocked():
                ray.init(
                    "local",
                    # Only bookkeeping: every replica that was asked for must find a place.
                    num_cpus=max(
                        usable_cores(), sum(m.most_replicas * (m.threads or 1) for m in models)
                    ),
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                )
            yield
        finally:
            # Listed first: HAProxy and the workers outlive their parents, and could not be found later.
            descendants = psutil.Process().children(recursive=True)
            ray.shutdown()
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            janitor.communicate()
            psutil.wait_procs(descendants, timeout=3)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Processes started meanwhile keep them blocked. A signal to the whole process group, as from
    `timeout` or a closing terminal, then reaches only the driver, which drains before it stops Ray."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
