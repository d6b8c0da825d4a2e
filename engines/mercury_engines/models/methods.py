"""Chooses how a model decodes. Gateways use this too, so it must not import torch."""

from collections.abc import Mapping
from typing import TypeVar

from mercury_engines.errors import MercuryError
from mercury_engines.models.sources.source import ModelSource

T = TypeVar("T")


def choose_method(requested: str | None, source: ModelSource) -> str:
    decoding = source.read_config().decoding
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
    by_word = decoding.method_in_hub_id
    named = _implied(by_word, source)
    if by_word and named is None:
        choices = " or ".join(f"{method} for {word.upper()}" for word, method in by_word.items())
        raise MercuryError(
            f"this model's files do not say how it was trained; set method to {choices}"
        )
    return named or offered[0]


def choose_editing(requested: bool | None, source: ModelSource) -> bool:
    """Returns whether the model edits its tokens by default."""
    decoding = source.read_config().decoding
    can_edit = decoding.editing_threshold is not None
    if requested and not can_edit:
        raise MercuryError(
            "token_editing is only for LLaDA2 models and converted diffusion decoders"
        )
    if requested is not None:
        return requested
    edits = _implied(decoding.editing_in_hub_id, source) if decoding.editing_in_hub_id else can_edit
    if edits is None and not source.dummy:
        raise MercuryError(
            "this model's files do not say whether it is LLaDA2.0 or LLaDA2.1; set token_editing to "
            "true (--token-editing) for 2.1, or to false (--no-token-editing) for 2.0"
        )
    return bool(edits)


def _implied(by_word: Mapping[str, T], source: ModelSource) -> T | None:
    named = [value for word, value in by_word.items() if word in source.hub_id.lower()]
    return named[0] if len(named) == 1 else None
