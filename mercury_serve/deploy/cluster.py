"""Joins a Ray cluster, or starts a private one and leaves nothing of it behind."""

import logging
import os
import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.machine import usable_cores
from mercury_serve.config import Settings
from mercury_serve.deploy.environment import configure_for_cluster, configure_private_ray
from mercury_serve.deploy.process import STOP_SIGNALS
from mercury_serve.deploy.ray_compat import BIND_OPTIONS
from mercury_serve.deploy.reaper import reaper
from mercury_serve.deploy.tls import haproxy_bind_options

_OBJECT_STORE_BYTES = 80 * 2**20  # Only token ids and text pass through it.


def connect_ray(models: Sequence[Settings], **options: Any) -> AbstractContextManager[None]:
    """Joins the cluster at the `address` setting or else starts a private Ray. `options` go to `ray.init`."""
    address = models[0].address
    return _joined_cluster(address, options) if address else _private_ray(models, options)


@contextmanager
def _joined_cluster(address: str, options: Mapping[str, Any]) -> Iterator[None]:
    configure_for_cluster()
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING, **options)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        cause = str(error).splitlines()[0]
        raise MercuryError(f"cannot join the Ray cluster at {address}: {cause}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_ray(models: Sequence[Settings], options: Mapping[str, Any]) -> Iterator[None]:
    # TMPDIR is ignored, because Ray's socket paths must stay within 107 bytes.
    private = tempfile.TemporaryDirectory(prefix="mercury-", dir="/tmp", ignore_cleanup_errors=True)
    with private as folder, reaper(folder):
        configure_private_ray(Path(folder))
        os.environ[BIND_OPTIONS] = haproxy_bind_options(models[0], Path(folder))
        import ray

        # Ray's CPUs are only bookkeeping, so declare enough for every replica that was asked for.
        needed = sum(model.replica_limit * (model.threads or 1) for model in models)
        try:
            with _stop_signals_blocked():
                ray.init(
                    "local",
                    num_cpus=max(usable_cores(), needed),
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    **options,
                )
            yield
        finally:
            ray.shutdown()


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Blocks the stop signals, which stay blocked in any process started meanwhile.

    A signal to the whole process group, as from `timeout` or a closing terminal, then reaches only the driver,
    which drains before it stops Ray.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
