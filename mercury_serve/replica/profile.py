"""Builds the controller's profile at start-up: the measured cost of a forward pass, and the quality ladder."""

import time
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch

from mercury_engines import Engine, MercuryError
from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.builds import cache_root
from mercury_engines.hooks import HIGH
from mercury_engines.models.model import Model
from mercury_engines.models.sources.drafts import with_drafter
from mercury_engines.runtime.base import Loop
from mercury_engines.sampling import INSTANT
from mercury_serve.config import Settings
from mercury_serve.control.calibration import Calibration
from mercury_serve.control.cost import CostModel
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.control.ladder import ASSUMED_QUALITY, Ladder, Pace

SHIPPED_CALIBRATIONS = Path(__file__).with_name("calibrations")
"""Those of the built-in models, named as in the cache. One that the operator measured comes first."""
_WIDTHS = (1, 4, 8, 16, 48, 128, 512, 2048)
_LONG_PASS_SECONDS = 0.06  # Widths are timed up to the first whose forward pass takes this long.
_SPAN, _ROWS, _FEW_ROWS, _KEYS = 32, 48, 16, 512  # Tokens per span, rows of logits, cached tokens.
_REPEATS = 3
_SECONDS_PER_SEQUENCE = 1e-4  # A guess at the step loop's overhead. The first steps correct it.


def profile_of(engine: Engine, settings: Settings, calibrated: bool = True) -> ReplicaProfile:
    loop = engine.loop
    fingerprint = engine.model.fingerprint
    stored = read_calibration(settings, fingerprint, engine.method) if calibrated else None
    method = loop.method
    ladder = (
        stored.ladder
        if stored
        else Ladder.assumed(engine.method, method.block_size, method.has_ladder)
    )
    profile = _timed(loop, ladder, settings)
    if loop.draft is None:
        return profile
    pace = Pace(2, 4, 4) if loop.draft.method.block_size > 1 else Pace(1, 1, 1)
    assumed = Ladder(
        {HIGH: pace}, batch_paces={HIGH: Pace(1, 1, 1)}, quality={HIGH: ASSUMED_QUALITY[INSTANT]}
    )
    return replace(
        profile, draft=_timed(loop.draft, (stored and stored.draft_ladder) or assumed, settings)
    )


def _timed(loop: Loop, ladder: Ladder, settings: Settings) -> ReplicaProfile:
    largest = settings.max_sequences * loop.method.block_size
    cost = measure_cost(loop.backend, loop.limits.max_model_len, largest)
    return ReplicaProfile(cost, ladder, settings.max_sequences, loop.scheduler.config.chunk_size)


def drafter_fingerprint(settings: Settings) -> str | None:
    draft = settings.draft_source(offline=True)
    if draft is None:
        return None
    target = with_drafter(settings.source(offline=True), draft)
    if drafter := target.dflash_folder and Model(target).dflash_checkpoint:
        return drafter.identity
    return Model(draft).fingerprint


def calibration_path(
    settings: Settings, fingerprint: str, method: str, drafter: str | None
) -> Path:
    # A converted decoder has another ladder when its editing is turned off.
    is_unedited = settings.token_editing is False and settings.source(offline=True).block_conversion
    name = "-".join(
        filter(None, (fingerprint, method, drafter, "unedited" if is_unedited else None))
    )
    usual = cache_root(settings.cache_dir) / "calibrations" / f"{name}.json"
    return (settings.calibration or usual).expanduser()


def read_calibration(settings: Settings, fingerprint: str, method: str) -> Calibration | None:
    drafter = drafter_fingerprint(settings)
    path = calibration_path(settings, fingerprint, method, drafter)
    if settings.calibration is None and not path.exists():
        path = SHIPPED_CALIBRATIONS / path.name
        if not path.exists():
            return None
    stored = Calibration.read(path)
    has_other_drafter = stored.drafter not in (None, drafter)
    if (stored.fingerprint, stored.method) != (fingerprint, method) or has_other_drafter:
        raise MercuryError(
            f"{path} was measured on other weights, another draft model or another method "
            f"({stored.model}, {stored.method}); run `mercury eval --calibrate` again"
        )
    return stored


@torch.inference_mode()
def measure_cost(backend: Backend, context: int, max_rows: int) -> CostModel:
    """Times forward passes, which also warms the back end up. Nothing is committed to the KV cache."""
    num_keys, num_rows = min(_KEYS, context), _FEW_ROWS if max_rows <= _FEW_ROWS else _ROWS
    pages = [0] * -(-num_keys // backend.kv_cache.page_size)

    def seconds(width: int, cached: int = 0, rows: int = 1) -> float:
        lengths = (min(_SPAN, width - at) for at in range(0, width, _SPAN))
        spans = [Span.causal([0] * length, pages, cached) for length in lengths]
        started = time.perf_counter()
        backend.head(backend.forward(spans).hidden[:rows])[0, 0].item()  # `item` waits for the GPU.
        return time.perf_counter() - started

    widths = []
    for width in _WIDTHS:
        widths.append(width)
        if min(seconds(width), seconds(width)) > _LONG_PASS_SECONDS and width >= num_rows:
            break
    cases = [*((width, 0, 1) for width in widths), (1, num_keys, 1), (num_rows, 0, num_rows)]
    # The cases take turns and each keeps its best time, because other processes are starting up too.
    rounds = [[seconds(*case) for case in cases] for _ in range(_REPEATS)]
    *base, with_keys, with_rows = (min(times) for times in zip(*rounds, strict=True))
    # Each term has a floor, because one that starts at zero could never be corrected.
    per_key = max(with_keys - base[0], base[0] / 100) / num_keys
    per_row = max(with_rows - base[widths.index(num_rows)], base[0] / 100) / (num_rows - 1)
    increasing = tuple(accumulate(base, lambda earlier, later: max(1.001 * earlier, later)))
    return CostModel(tuple(widths), increasing, per_key, per_row, _SECONDS_PER_SEQUENCE)
