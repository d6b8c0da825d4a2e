"""Chooses a model's decoding method. Gateways use this too, so it must not import torch."""

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import read_config
from mercury_engines.models.source import ModelSource


def choose_method(requested: str | None, source: ModelSource) -> str:
    decoding = read_config(source.folder).decoding
    offered = ("verify", *decoding.methods) if source.conversion else decoding.methods
    if requested in offered:
        return str(requested)
    if requested == "verify" and offered == ("autoregressive",):
        raise MercuryError(
            "method 'verify' needs a denoiser, and this model has none; make one with `mercury convert`"
        )
    if requested not in (None, "auto"):
        raise MercuryError(
            f"method {requested!r} is not available for this model; use {' or '.join(offered)}"
        )
    by_word = decoding.method_in_name
    named = [method for word, method in by_word.items() if word in source.name.lower()]
    if by_word and len(named) != 1:
        choices = " or ".join(f"{method} for {word.upper()}" for word, method in by_word.items())
        raise MercuryError(
            f"neither this model's config nor its name says how it was trained; set method to {choices}"
        )
    return (named or offered)[0]
