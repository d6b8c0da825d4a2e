"""Holds a request's quality and pace to the floors that it may not go under."""

from dataclasses import replace

from mercury_engines import Sampling
from mercury_engines.hooks import HIGH
from mercury_engines.sampling import INSTANT, Quality, clamp_rung, is_below
from mercury_serve.config import Settings
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.requests import GenerationRequest


def with_floors(
    sampling: Sampling, body: GenerationRequest, key: Key | None, settings: Settings, is_exact: bool
) -> tuple[Sampling, str | None]:
    """Returns the sampling to use, and the lowest rung that an objective may force.

    The model's `min_quality` is only a default. The key's binds, and so does `high` where `is_exact` says that
    an answer which is nearly right is wrong, as in structured output and code.
    """
    of_key = key.min_quality if key else None
    floor: Quality | None = "high" if is_exact else of_key
    lowest = body.min_quality or of_key or settings.min_quality
    if floor is None or floor == INSTANT:
        return sampling, lowest
    # A pace of the request's own is on no rung, and could be faster than any.
    sampling = replace(
        sampling,
        quality=floor if is_below(sampling.quality or HIGH, floor) else sampling.quality,
        preset=None,
        denoising_steps=None,
        threshold=None,
        factor=None,
        credit=None,
        cache=sampling.cache if of_key in (None, INSTANT) else None,
    )
    return sampling, clamp_rung(lowest or floor, floor=floor)
