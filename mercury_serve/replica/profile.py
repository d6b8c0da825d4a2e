"""What a replica learns of itself at its start: its costs, by timing them, and its ladder."""

import time
from itertools import accumulate
from pathlib import Path

import torch

from mercury_engines import Engine, MercuryError
from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.builds import cache_root
from mercury_serve.config import Settings
from mercury_serve.control.calibration import Calibration
from mercury_serve.control.cost import CostModel
from mercury_serve.control.forecast import Profile
from mercury_serve.control.ladder import Ladder

_WIDTHS = (1, 4, 16, 48, 128, 512, 2048)
_LONG_PASS_SECONDS = 0.06  # No wider pass is timed than the first that takes this long.
_SPAN, _ROWS, _FEW_ROWS, _KEYS = 32, 48, 16, 512
_REPEATS = 3
_SECONDS_PER_SEQUENCE = 1e-4  # The loop's own work: a guess, which the first steps correct.


def profile_of(engine: Engine, settings: Settings, calibrated: bool = True) -> Profile:
    loop = engine.loop
    stored = (
        read_calibration(settings, loop.model_fingerprint, engine.method) if calibrated else None
    )
    ladder = stored.ladder if stored else Ladder.assumed(engine.method, loop.method.block_size)
    largest = settings.max_sequences * loop.method.block_size
    cost = measure_cost(loop.backend, loop.limits.max_model_len, largest)
    return Profile(cost, ladder, settings.max_sequences, loop.scheduler.chunk_size)


def calibration_path(settings: Settings, fingerprint: str, method: str) -> Path:
    usual = cache_root(settings.cache_dir) / "calibrations" / f"{fingerprint}-{method}.json"
    return (settings.calibration or usual).expanduser()


def read_calibration(settings: Settings, fingerprint: str, method: str) -> Calibration | None:
    path = calibration_path(settings, fingerprint, method)
    if settings.calibration is None and not path.exists():
        return None
    stored = Calibration.read(path)
    if (stored.fingerprint, stored.method) != (fingerprint, method):
        raise MercuryError(
            f"{path} was measured on other weights or another method ({stored.model}, {stored.method}); "
            "run `mercury eval --calibrate` again"
        )
    return stored


@torch.inference_mode()
def measure_cost(backend: Backend, context: int, most_rows: int) -> CostModel:
    """Nothing is committed, so the pool stays as it was. It also warms the back end up."""
    keys, many = min(_KEYS, context), _FEW_ROWS if most_rows <= _FEW_ROWS else _ROWS
    pages = [0] * -(-keys // backend.kv_cache.page_size)

    def seconds(width: int, cached: int = 0, rows: int = 1) -> float:
        spans = [
            Span.causal([0] * min(_SPAN, width - at), pages, cached)
            for at in range(0, width, _SPAN)
        ]
        started = time.perf_counter()
        backend.head(backend.forward(spans).hidden[:rows])[0, 0].item()  # Reading waits for a GPU.
        return time.perf_counter() - started

    widths = []
    for width in _WIDTHS:
        widths.append(width)
        if min(seconds(width), seconds(width)) > _LONG_PASS_SECONDS and width >= many:
            break
    cases = [*((width, 0, 1) for width in widths), (1, keys, 1), (many, 0, many)]
    # In turns, keeping each case's best time: other processes start up beside this one.
    rounds = [[seconds(*case) for case in cases] for _ in range(_REPEATS)]
    *bare, with_keys, with_rows = (min(times) for times in zip(*rounds, strict=True))
    # A term that starts at zero could never be corrected.
    per_key = max(with_keys - bare[0], bare[0] / 100) / keys
    per_row = max(with_rows - bare[widths.index(many)], bare[0] / 100) / (many - 1)
    rising = tuple(accumulate(bare, lambda earlier, later: max(1.001 * earlier, later)))
    return CostModel(tuple(widths), rising, per_key, per_row, _SECONDS_PER_SEQUENCE)
