"""How fast a request is denoised: the quality ladder, presets and step caps."""

from collections.abc import Collection
from dataclasses import dataclass, fields

from mercury_engines.errors import RequestError
from mercury_engines.hooks import HIGH
from mercury_engines.sampling import CUSTOM, PRESET_STEPS, STEP_WINDOW, Sampling


@dataclass(frozen=True)
class Rung:
    """The settings of one rung below `high`, for the methods that denoise a block."""

    threshold: float
    """`masked` and `block` fill in every position whose confidence passes this."""
    step_cap: int | None
    """`masked` and `block` take at most this many steps per 32 tokens."""
    canvas_steps: int
    """`uniform` takes at most this many steps per canvas."""
    entropy_bound: float
    """`uniform` keeps its most confident positions until their entropies sum to this."""


LADDER = {
    "medium": Rung(threshold=0.8, step_cap=None, canvas_steps=24, entropy_bound=0.3),
    "low": Rung(threshold=0.7, step_cap=16, canvas_steps=12, entropy_bound=1.0),
    "instant": Rung(threshold=0.5, step_cap=8, canvas_steps=6, entropy_bound=3.0),
}
TOLERANCES = {"medium": 0.3, "low": 0.1}
"""Speculative decoding also accepts a draft token that is this likely, relative to the model's best token.

A lower tolerance breaks grammar, so its `instant` is a draft model that writes alone.
"""

_FOR_EVERY_METHOD = {
    "max_new_tokens", "temperature", "top_p", "top_k", "seed", "ignore_eos",
    "min_p", "min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "logit_bias", "logprobs", "quality", "preset", "denoising_steps", "adapter", "prediction",
}  # fmt: skip


def check_settings(
    sampling: Sampling, method: str, honoured: Collection[str], fewest_steps: int
) -> None:
    """Rejects any setting that `method` would have to ignore."""
    supported = {*_FOR_EVERY_METHOD, *honoured}
    for field in fields(sampling):
        if getattr(sampling, field.name) is not None and field.name not in supported:
            message = f"{field.name} is not supported by this model's method, {method}"
            raise RequestError(message, field.name, "unsupported_parameter")
    if sampling.denoising_steps and sampling.denoising_steps < fewest_steps:
        message = f"denoising_steps must be at least {fewest_steps} for this model"
        raise RequestError(message, "denoising_steps")


def step_cap(sampling: Sampling, fewest_steps: int) -> int | None:
    """Returns the request's cap on steps per 32 tokens. A preset's cap is raised to the model's minimum."""
    if sampling.preset and not sampling.denoising_steps:
        return max(PRESET_STEPS[sampling.preset], fewest_steps)
    return sampling.denoising_steps


def rung_of(sampling: Sampling, *own_pace: object) -> str:
    """Returns the request's rung. It is `custom` if any of `own_pace`, the method's pace settings, is set."""
    if sampling.denoising_steps or sampling.preset or any(value is not None for value in own_pace):
        return CUSTOM
    return sampling.quality or HIGH


def steps_between(cap: int, begin: int, end: int, total: int, fewest: int = 1) -> int:
    """Returns the steps that `cap` allows for tokens `begin` to `end` of an answer of at most `total`.

    Each share is a difference of one running sum, so rounding errors never accumulate. `fewest` steps are kept
    back for a short last block.
    """

    def spent(tokens: int) -> int:
        whole = -(-cap * total // STEP_WINDOW)
        share = max(0, min(-(-cap * tokens // STEP_WINDOW), whole - fewest))
        return whole if tokens >= total else share

    return max(fewest, spent(end) - spent(begin))
