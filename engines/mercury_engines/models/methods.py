"""Which method a model gets. Free of torch, since gateways must know too."""

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import read_config
from mercury_engines.models.source import ModelSource


def choose_method(asked: str | None, source: ModelSource) -> str:
    decoding = read_config(source.folder).decoding
    offered = ("verify", *decoding.methods) if source.conversion else decoding.methods
    if asked in offered:
        return str(asked)
    if asked == "verify" and offered == ("autoregressive",):
        raise MercuryError(
            "method 'verify' needs a denoiser, and this model has none; make one with `mercury convert`"
        )
    if asked not in (None, "auto"):
        raise MercuryError(
            f"method {asked!r} is not available for this model; use {' or '.join(offered)}"
        )
    named = [
        method for word, method in decoding.method_in_name.items() if word in source.name.lower()
    ]
    if decoding.method_in_name and len(named) != 1:
        ways = " or ".join(
            f"{method} for {word.upper()}" for word, method in decoding.method_in_name.items()
        )
        raise MercuryError(
            f"neither this model's config nor its name says how it was trained; set method to {ways}"
        )
    return (named or offered)[0]
