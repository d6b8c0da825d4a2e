"""The sampling parameters of one request, and the order of the quality rungs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from mercury_engines.errors import RequestError

Quality = Literal["high", "medium", "low", "instant"]
Order = Literal[
    "confidence", "entropy", "margin", "random", "left_to_right", "left_first", "plan_first"
]
Schedule = Literal["linear", "cosine"]
Preset = Literal["chat", "code", "long"]

RUNGS: tuple[str, ...] = get_args(Quality)
LOW, INSTANT = RUNGS[-2:]
CUSTOM = "custom"
"""The rung that is reported when a request sets its own pace, such as a step count or a threshold."""
_DEPTHS = {CUSTOM: 0} | {rung: depth for depth, rung in enumerate(RUNGS)}
STEP_WINDOW = 32
"""`denoising_steps` is a number of steps per this many tokens."""

PRESET_STEPS = {"chat": 8, "code": 12, "long": 15}
PRESET_SCHEDULE, PRESET_REFINE_STEPS, PRESET_TEMPERATURE = "cosine", 3, 0.7

_ORDER_OF_CONFIDENCE = {"probability": "confidence", "neg_entropy": "entropy", "margin": "margin"}
_CHOICES = {
    "quality": RUNGS,
    "order": get_args(Order),
    "schedule": get_args(Schedule),
    "preset": get_args(Preset),
    "confidence": tuple(_ORDER_OF_CONFIDENCE),
    "cache": ("prefix", "dual"),
}
_BLOCK_COUNTS = ("block_size", "sub_block_size", "steps", "steps_per_block")
_AT_LEAST_ONE = ("max_new_tokens", *_BLOCK_COUNTS, "denoising_steps", "canvas")
_AT_LEAST_ZERO = ("top_k", "refine_steps", "max_post_steps", "min_tokens", "logprobs")


def is_below(rung: str, other: str) -> bool:
    """Whether `rung` is of lower quality. `CUSTOM` is never lowered, so it counts as the top rung."""
    return _DEPTHS[rung] > _DEPTHS[other]


def clamp_rung(rung: str, best: str = RUNGS[0], floor: str = RUNGS[-1]) -> str:
    """Returns the nearest rung that is neither above `best` nor below `floor`. `floor` wins a conflict."""
    rung = best if is_below(best, rung) else rung
    return floor if is_below(rung, floor) else rung


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """One request's sampling parameters, as docs/python.md describes them. None means the model's default."""

    max_new_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    ignore_eos: bool = False
    min_p: float = 0.0
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    logprobs: int | None = None
    adapter: str | None = None
    prediction: Sequence[int] | None = field(default=None, hash=False)

    quality: Quality | None = None
    preset: Preset | None = None
    denoising_steps: int | None = None
    threshold: float | None = None
    factor: float | None = None
    credit: bool | None = None
    steps_per_block: int | None = None
    steps: int | None = None

    block_size: int | None = None
    sub_block_size: int | None = None
    schedule: Schedule | None = None
    eps: float | None = None
    order: Order | None = None
    confidence: Literal["probability", "neg_entropy", "margin"] | None = None
    refine_steps: int | None = None
    editing_threshold: float | None = None
    max_post_steps: int | None = None
    cache: Literal["prefix", "dual"] | None = None
    canvas: int | None = None
    suffix: Sequence[int] | None = field(default=None, hash=False)

    @classmethod
    def from_preset(cls, preset: Preset, **settings: Any) -> "Sampling":
        """Also applies the preset's temperature, which `preset=` alone cannot tell from the default one."""
        settings.setdefault("temperature", PRESET_TEMPERATURE)
        return cls(preset=preset, **settings)

    @property
    def ranking(self) -> str | None:
        """The fill order, from `order` or from `confidence`, the published samplers' name for it."""
        return self.order or _ORDER_OF_CONFIDENCE.get(self.confidence or "")

    @property
    def alters_logits(self) -> bool:
        """Whether the request needs logits processors."""
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty - 1
        return bool(any(penalties) or self.logit_bias or self.min_p or self.min_tokens)

    def __post_init__(self) -> None:
        for names, least in ((_AT_LEAST_ONE, 1), (_AT_LEAST_ZERO, 0)):
            for name in names:
                count = getattr(self, name)
                is_valid = count is None or (isinstance(count, int) and count >= least)
                _require(is_valid, name, f"{least} or more")
        for name in ("threshold", "editing_threshold", "eps", "min_p"):
            value = getattr(self, name)
            _require(value is None or 0 <= value <= 1, name, "from 0 to 1")
        for name, choices in _CHOICES.items():
            _require(getattr(self, name) in (None, *choices), name, f"one of {', '.join(choices)}")
        _require(self.factor is None or 0 < self.factor < math.inf, "factor", "above 0")
        _require(0 <= self.temperature < math.inf, "temperature", "0 or more")
        for name in ("presence_penalty", "frequency_penalty"):
            _require(-2 <= getattr(self, name) <= 2, name, "from -2 to 2")
        _require(0.01 <= self.repetition_penalty <= 100, "repetition_penalty", "from 0.01 to 100")
        biases = (self.logit_bias or {}).values()
        _require(all(-100 <= bias <= 100 for bias in biases), "logit_bias", "from -100 to 100")
        token_limit = self.max_new_tokens or math.inf
        _require(self.min_tokens <= token_limit, "min_tokens", "within the token limit")
        _require(0 < self.top_p <= 1, "top_p", "above 0 and at most 1")
        _require(self.seed is None or isinstance(self.seed, int), "seed", "an integer")
        _require(not (self.order and self.confidence), "confidence", "left out when order is given")
        has_both = self.steps and self.steps_per_block
        _require(not has_both, "steps", "left out when steps_per_block is given")


def _require(holds: bool, name: str, expected: str) -> None:
    if not holds:
        raise RequestError(f"{name} must be {expected}", name)
