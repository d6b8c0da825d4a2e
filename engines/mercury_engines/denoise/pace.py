"""How fast a request is denoised: the quality ladders, presets and step caps."""

from collections.abc import Collection
from dataclasses import dataclass, fields

from mercury_engines.errors import RequestError
from mercury_engines.hooks import HIGH
from mercury_engines.sampling import CUSTOM, PRESET_STEPS, STEP_WINDOW, Sampling


@dataclass(frozen=True)
class Rung:
    """One step down from the model's reference setting, for each kind of method."""

    threshold: float
    """`masked` and `block` fill every position more confident than this..."""
    step_cap: int | None
    """...and take at most this many steps for 32 tokens."""
    canvas_steps: int
    """`uniform` takes at most this many steps a canvas..."""
    entropy_bound: float
    """...and keeps positions whose entropies sum to this."""
    tolerance: float
    """`verify` also keeps a draft at least this likely, relative to the model's best token..."""
    extra_drafts: int = 0
    """...drafts this many more than its denoiser's block..."""
    stop_tolerance: float | None = None
    """...and ends an answer where ending is this likely, or wrong drafts would make it ramble on."""


LADDER = {
    "medium": Rung(threshold=0.8, step_cap=None, canvas_steps=24, entropy_bound=0.3, tolerance=0.3),
    "low": Rung(threshold=0.7, step_cap=16, canvas_steps=12, entropy_bound=1.0, tolerance=0.1),
    "instant": Rung(
        threshold=0.5,
        step_cap=8,
        canvas_steps=6,
        entropy_bound=3.0,
        tolerance=1e-5,
        extra_drafts=1,
        stop_tolerance=0.03,
    ),
}

_FOR_EVERY_METHOD = {
    "max_new_tokens", "temperature", "top_p", "top_k", "seed", "ignore_eos",
    "min_p", "min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "logit_bias", "logprobs", "quality", "preset", "denoising_steps", "adapter",
}  # fmt: skip


def check_settings(
    sampling: Sampling, method: str, honoured: Collection[str], fewest_steps: int
) -> None:
    """Refuse whatever `method` would have to ignore."""
    for field in fields(sampling):
        if getattr(sampling, field.name) is not None and field.name not in {
            *_FOR_EVERY_METHOD,
            *honoured,
        }:
            message = f"{field.name} is not supported by this model's method, {method}"
            raise RequestError(message, field.name, "unsupported_parameter")
    if sampling.denoising_steps and sampling.denoising_steps < fewest_steps:
        raise RequestError(
            f"denoising_steps must be at least {fewest_steps} for this model",
            "denoising_steps",
        )


def step_cap(sampling: Sampling, fewest_steps: int) -> int | None:
    """The request's own cap. A preset bends to what the model can do."""
    if sampling.preset and not sampling.denoising_steps:
        return max(PRESET_STEPS[sampling.preset], fewest_steps)
    return sampling.denoising_steps


def rung_of(sampling: Sampling, *own_pace: object) -> str:
    """`own_pace` holds the method's settings that, if given, take the ladder's place."""
    if sampling.denoising_steps or sampling.preset or any(value is not None for value in own_pace):
        return CUSTOM
    return sampling.quality or HIGH


def steps_between(cap: int, begin: int, end: int, total: int, fewest: int = 1) -> int:
    """The steps that a cap allows for the answer's tokens `begin` to `end`, of `total` at most.

    Shares are differences of one running sum, so rounding never adds up, and steps are kept back
    for a short last block.
    """

    def spent(tokens: int) -> int:
        whole = -(-cap * total // STEP_WINDOW)
        return (
            whole
            if tokens >= total
            else max(0, min(-(-cap * tokens // STEP_WINDOW), whole - fewest))
        )

    return max(fewest, spent(end) - spent(begin))
