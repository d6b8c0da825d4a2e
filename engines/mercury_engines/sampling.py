"""What a caller may ask of one generation."""

import math
from dataclasses import dataclass

from mercury_engines.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Settings for one sequence. Under `verify`, the last three change speed, never the answer."""

    max_new_tokens: int | None = None
    """None lets the answer fill the context."""
    temperature: float = 1.0
    """0 takes the most likely token."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    seed: int | None = None
    """None draws a fresh seed."""
    ignore_eos: bool = False
    block_size: int | None = None
    """The most positions drafted in a step; None leaves it to the model."""
    steps_per_block: int | None = None
    """Denoising passes over each block; None leaves it to the model."""
    threshold: float | None = None
    """Drafts at least this confident are revealed ahead of their denoising pass."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "block_size", "steps_per_block"):
            count = getattr(self, name)
            _require(count is None or (isinstance(count, int) and count >= 1), name, "1 or more")
        _require(0 <= self.temperature < math.inf, "temperature", "0 or more")
        _require(0 < self.top_p <= 1, "top_p", "above 0 and at most 1")
        _require(isinstance(self.top_k, int) and self.top_k >= 0, "top_k", "0 or more")
        _require(self.seed is None or isinstance(self.seed, int), "seed", "an integer")
        _require(self.threshold is None or 0 <= self.threshold <= 1, "threshold", "from 0 to 1")


def _require(holds: bool, name: str, expected: str) -> None:
    if not holds:
        raise RequestError(f"{name} must be {expected}", name)
