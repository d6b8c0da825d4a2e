"""Rotary frequencies, with the scaling that a checkpoint declares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position, one for each pair of dimensions (j, j + pairs). The rest are not rotated."""
    gain: float = 1.0
    """Multiplies cos and sin."""
    query_growth: tuple[float, int] | None = None
    """With (beta, length), queries are multiplied by 1 + beta * ln(1 + position // length)."""


def read_rope(config: Mapping[str, Any], head_size: int) -> Rope:
    # transformers 5 writes `rope_parameters`; earlier releases wrote the other two keys.
    declared = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = float(declared.get("rope_theta") or config.get("rope_theta", 10000.0))
    kind = declared.get("rope_type") or declared.get("type") or "default"
    share = declared.get("partial_rotary_factor") or config.get("partial_rotary_factor", 1.0)
    if kind == "proportional":  # Pairs span the whole head, and the slow ones stand still.
        pairs = range(head_size // 2)
        turning = int(share * head_size // 2)
        return Rope(
            tuple(
                (p < turning) * theta ** (-2 * p / head_size) / declared.get("factor", 1.0)
                for p in pairs
            )
        )
    size = int(head_size * share)
    plain = [theta ** (-2 * pair / size) for pair in range(size // 2)]
    if kind in ("default", "dynamic"):  # The latter scales only past the trained length.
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
        first, last = _yarn_pairs(declared, size, theta, trained)
        kept = [1 - _ramp(pair, first, last) for pair in range(len(plain))]
        gain = _yarn_gain(declared, factor)
    else:
        raise ValueError(
            f"rope type {kind!r} is not supported; use linear, llama3, yarn or dynamic"
        )
    # Each pair blends its trained frequency, with weight `kept`, and a slowed one.
    blended = tuple(f * (k + (1 - k) / factor) for f, k in zip(plain, kept, strict=True))
    beta = declared.get("llama_4_scaling_beta")
    return Rope(blended, gain, (beta, trained) if beta else None)


def scaled_length(config: Mapping[str, Any]) -> int:
    """How far the declared scaling reaches. Some configs leave `max_position_embeddings` as it was."""
    declared = config.get("rope_parameters") or config.get("rope_scaling") or {}
    trained = declared.get("original_max_position_embeddings", config["max_position_embeddings"])
    stretches = (declared.get("rope_type") or declared.get("type")) in ("linear", "yarn")
    return max(
        config["max_position_embeddings"], int(trained * declared["factor"]) if stretches else 0
    )


def _ramp(value: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (value - low) / ((high - low) or 1e-3)))


def _yarn_pairs(
    declared: Mapping[str, Any], head_size: int, theta: float, trained: int
) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns over the trained length."""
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
    stretch = 0.1 * math.log(max(factor, 1.0))
    if declared.get("mscale") and declared.get("mscale_all_dim"):
        return float(
            (1 + declared["mscale"] * stretch) / (1 + declared["mscale_all_dim"] * stretch)
        )
    return 1 + stretch
