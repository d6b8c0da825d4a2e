"""Defaults for the fields that a request leaves out, from the checkpoint, the operator and the method."""

from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from mercury_engines import MercuryError, Sampling
from mercury_engines.files import read_json
from mercury_engines.hooks import HIGH
from mercury_engines.methods.pace import rung_of
from mercury_serve.config import Settings
from mercury_serve.protocol.access import SamplingDefaults

_GROWING_CANVAS = 128  # Positions, from the start of the open block.
_CONFIG_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


def sampling_defaults(folder: Path, settings: Settings) -> dict[str, float]:
    """Returns the defaults by the name of the request field. The operator's override the checkpoint's."""
    path, own = folder / "generation_config.json", settings.sampling_defaults.given()
    if settings.generation_config == "none" or not path.exists():
        return own
    config = read_json(path)
    stored = {name.replace("_new", ""): config.get(name) for name in _CONFIG_KEYS}
    if config.get("do_sample") is False:
        stored["temperature"] = 0
    try:
        return SamplingDefaults.model_validate(stored | own).given()
    except ValidationError as error:
        fault = error.errors()[0]
        raise MercuryError(
            f"{path}: {fault['loc'][0]}: {fault['msg']}; "
            "replace it in sampling_defaults, or set generation_config to none"
        ) from None


def for_masked_model(sampling: Sampling, settings: Settings) -> Sampling:
    """Applies the operator's canvas and cache settings to a request for a masked diffusion model.

    `high` must match the reference sampler, which starts with a mask for every token that the answer may have.
    """
    is_reference = rung_of(sampling, sampling.threshold) == HIGH
    canvas = _GROWING_CANVAS if settings.grow_canvas and not is_reference else None
    return replace(sampling, canvas=canvas, cache=sampling.cache or settings.approximate_cache)


def require_suitable_cache(settings: Settings, method: str) -> None:
    if settings.approximate_cache and method != "masked":
        raise MercuryError(
            f"approximate_cache is only for method masked; the cache of {method} is exact"
        )
