"""Computes the frequencies of rotary position embeddings (RoPE), with the scaling that a config declares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rope:
    """One layer's RoPE settings. Its `repr` is hashed into the model's fingerprint."""

    frequencies: tuple[float, ...]
    """Radians per position for each pair of dimensions (j, j + pairs). Any other dimensions are not rotated."""
    gain: float = 1.0
    """The factor on cos and sin, which YaRN calls the attention factor."""
    query_growth: tuple[float, int] | None = None
    """With (beta, length), queries are multiplied by 1 + beta * ln(1 + position // length)."""


def read_rope(config: Mapping[str, Any], head_size: int) -> Rope:
    declared = _declared(config)
    theta = float(declared.get("rope_theta") or config.get("rope_theta", 10000.0))
    kind = declared.get("rope_type") or declared.get("type") or "default"
    fraction = declared.get("partial_rotary_factor") or config.get("partial_rotary_factor", 1.0)
    if kind == "proportional":  # The pairs span the whole head, but the slowest are not rotated.
        rotated, factor = int(fraction * head_size // 2), declared.get("factor", 1.0)
        scaled = (theta ** (-2 * pair / head_size) / factor for pair in range(head_size // 2))
        return Rope(tuple(each if pair < rotated else 0.0 for pair, each in enumerate(scaled)))
    size = int(head_size * fraction)
    unscaled = [theta ** (-2 * pair / size) for pair in range(size // 2)]
    if kind in ("default", "dynamic"):  # Dynamic scaling starts only past the trained length.
        return Rope(tuple(unscaled))

    factor = float(declared["factor"])
    trained = declared.get("original_max_position_embeddings", config["max_position_embeddings"])
    gain = 1.0
    if kind == "linear":
        kept = [0.0] * len(unscaled)
    elif kind == "llama3":
        low, high = declared["low_freq_factor"], declared["high_freq_factor"]
        kept = [_ramp(trained * frequency / math.tau, low, high) for frequency in unscaled]
    elif kind == "yarn":
        first, last = _yarn_pairs(declared, size, theta, trained)
        kept = [1 - _ramp(pair, first, last) for pair in range(len(unscaled))]
        gain = _yarn_gain(declared, factor)
    else:
        raise ValueError(
            f"rope type {kind!r} is not supported; use linear, llama3, yarn or dynamic"
        )
    # Each pair blends its trained frequency, with weight `kept`, with that frequency divided by `factor`.
    blended = tuple(f * (k + (1 - k) / factor) for f, k in zip(unscaled, kept, strict=True))
    beta = declared.get("llama_4_scaling_beta")
    return Rope(blended, gain, (beta, trained) if beta else None)


def scaled_length(config: Mapping[str, Any]) -> int:
    """Returns the context length after scaling, since some configs leave `max_position_embeddings` unscaled."""
    declared = _declared(config)
    length: int = config["max_position_embeddings"]
    trained = declared.get("original_max_position_embeddings", length)
    extends = (declared.get("rope_type") or declared.get("type")) in ("linear", "yarn")
    return max(length, int(trained * declared["factor"]) if extends else 0)


def _declared(config: Mapping[str, Any]) -> Mapping[str, Any]:
    # transformers 5 writes `rope_parameters`. Earlier releases wrote `rope_scaling` and `rope_theta`.
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def _ramp(value: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (value - low) / ((high - low) or 1e-3)))


def _yarn_pairs(
    declared: Mapping[str, Any], head_size: int, theta: float, trained: int
) -> tuple[float, float]:
    """Returns the indices of the pairs that make `beta_fast` and `beta_slow` turns over the trained length."""
    first, last = (
        head_size / 2 * math.log(trained / (turns * math.tau), theta)
        for turns in (declared.get("beta_fast") or 32, declared.get("beta_slow") or 1)
    )
    if declared.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_size - 1)


def _yarn_gain(declared: Mapping[str, Any], factor: float) -> float:
    if declared.get("attention_factor") is not None:
        return float(declared["attention_factor"])
    slope = 0.1 * math.log(max(factor, 1.0))
    if declared.get("mscale") and declared.get("mscale_all_dim"):
        return float((1 + declared["mscale"] * slope) / (1 + declared["mscale_all_dim"] * slope))
    return 1 + slope
