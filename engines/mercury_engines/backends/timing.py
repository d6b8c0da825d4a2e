"""Lets `auto` choose between torch and TensorRT by timing both on the GPU, once for each model and machine."""

import gc
import hashlib
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.builds import cache_root, require_writable_cache
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import loader_of
from mercury_engines.backends.tensorrt.library import find_library
from mercury_engines.errors import MercuryError
from mercury_engines.files import read_optional_json, write_json
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress

logger = logging.getLogger(__name__)

_BATCHES, _WIDTH, _CACHED = (1, 32), 8, 1024
_WARM_UPS, _REPEATS = 3, 9


def fastest_first(
    model: Model, choices: Sequence[BackendChoice], options: EngineOptions, progress: Progress
) -> list[BackendChoice]:
    """Moves TensorRT to the front if it is the faster. If the result cannot be stored, nothing is timed."""
    compiled = next((choice for choice in choices if choice.backend == "tensorrt"), None)
    eager = next((choice for choice in choices if choice.backend == "torch"), None)
    if compiled is None or eager is None:
        return list(choices)
    gpu = compiled.gpus[0]
    versions = torch.__version__, find_library(None, gpu).version
    key = (
        model.build_name,
        gpu.name,
        versions,
        options.context,
        options.variant,
        options.cuda_graphs,
        str(eager),
        str(compiled),
    )
    name = hashlib.sha256(repr((key, eager.precision)).encode()).hexdigest()[:32]
    path = cache_root(options.cache_dir) / "timings" / f"{name}.json"
    try:
        stored = _stored_times(path, (eager, compiled), partial(_timed, model, options, progress))
    except MercuryError as error:
        logger.warning("torch and TensorRT are not compared: %s", error)
        return list(choices)
    ours, theirs = (stored.get(backend, math.inf) for backend in ("torch", "tensorrt"))
    best = compiled if theirs < ours else choices[0]
    times = f"a step took {1000 * ours:.1f} ms with torch and {1000 * theirs:.1f} with TensorRT ({path})"
    return [replace(best, reason=f"{best.reason}; {times}"), *(c for c in choices if c is not best)]


def _stored_times(
    path: Path, rivals: Sequence[BackendChoice], timed: Callable[[BackendChoice], float | None]
) -> dict[str, float]:
    """Times the rivals that have no stored time. A failure is not stored, since its cause may pass."""

    def read() -> dict[str, float]:
        return {name: seconds for name, seconds in read_optional_json(path).items() if seconds}

    if len(times := read()) == len(rivals):
        return times
    require_writable_cache(path.parent)
    with FileLock(path.with_suffix(".lock")):
        times = read()
        for choice in rivals:
            if choice.backend not in times and (seconds := timed(choice)):
                times[choice.backend] = seconds
                write_json(path, times)
    return times


def _timed(
    model: Model, options: EngineOptions, progress: Progress, choice: BackendChoice
) -> float | None:
    """Returns None for a back end that does not work now."""
    try:
        loader = loader_of(choice.backend)
        return step_seconds(loader.open(model, choice, options, progress).backend, options)
    except Exception as error:  # A compiler, a driver or a kernel may raise anything.
        logger.warning(
            "Cannot time %s (each start tries it, unless you set backend): %s", choice, error
        )
        return None
    finally:
        gc.collect()  # The next one needs the memory that this one took.


@torch.inference_mode()
def step_seconds(backend: Backend, options: EngineOptions) -> float:
    """Returns the geometric mean of a step's time for one sequence and for a batch."""
    cached = max(0, min(_CACHED, options.context - _WIDTH))
    span = Span.causal([0] * _WIDTH, [0] * -(-cached // backend.kv_cache.page_size), cached)

    def seconds(batch: int) -> float:
        started = time.perf_counter()
        # `item` waits for the GPU.
        backend.head(backend.forward([span] * batch).hidden)[0, 0].item()
        return time.perf_counter() - started

    return statistics.geometric_mean(
        statistics.median([seconds(batch) for _ in range(_WARM_UPS + _REPEATS)][_WARM_UPS:])
        for batch in _BATCHES
    )
