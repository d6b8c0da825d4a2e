"""Rotary frequencies, with the scaling that a checkpoint declares."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position, one for each pair of dimensions (j, j + half)."""
    gain: float = 1.0
    """Multiplies cos and sin."""


def read_rope(config: dict[str, Any], head_size: int) -> Rope:
    # transformers 5 writes `rope_parameters`; earlier releases wrote the other two keys.
    declared = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = float(declared.get("rope_theta") or config.get("rope_theta", 10000.0))
    plain = [theta ** (-2 * pair / head_size) for pair in range(head_size // 2)]
    kind = declared.get("rope_type") or declared.get("type") or "default"
    if kind == "default":
        return Rope(tuple(plain))

    factor = float(declared["factor"])
    trained = declared.get("original_max_position_embeddings", config["max_position_embeddings"])
    gain = 1.0
    if kind == "linear":
        kept = [0.0] * len(plain)
    elif kind == "llama3":
        low, high = declared["low_freq_factor"], declared["high_freq_factor"]
        kept = [_ramp(trained * frequency / math.tau, low, high) for frequency in plain]
    elif kind == "yarn":
        first, last = _yarn_pairs(declared, head_size, theta, trained)
        kept = [1 - _ramp(pair, first, last) for pair in range(len(plain))]
        gain = _yarn_gain(declared, factor)
    else:
        raise ValueError(f"rope type {kind!r} is not supported; use linear, llama3 or yarn")
    # Each pair blends its trained frequency, with weight `kept`, and a slowed one.
    return Rope(tuple(f * (k + (1 - k) / factor) for f, k in zip(plain, kept, strict=True)), gain)


def _ramp(value: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (value - low) / ((high - low) or 1e-3)))


def _yarn_pairs(
    declared: dict[str, Any], head_size: int, theta: float, trained: int
) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns over the trained length."""
    first, last = (
        head_size / 2 * math.log(trained / (turns * math.tau), theta)
        for turns in (declared.get("beta_fast") or 32, declared.get("beta_slow") or 1)
    )
    if declared.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_size - 1)


def _yarn_gain(declared: dict[str, Any], factor: float) -> float:
    if declared.get("attention_factor") is not None:
        return float(declared["attention_factor"])
    stretch = 0.1 * math.log(max(factor, 1.0))
    if declared.get("mscale") and declared.get("mscale_all_dim"):
        return float(
            (1 + declared["mscale"] * stretch) / (1 + declared["mscale_all_dim"] * stretch)
        )
    return 1 + stretch
