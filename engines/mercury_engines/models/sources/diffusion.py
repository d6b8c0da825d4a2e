"""What `mercury.json` records of a model that was trained into a block diffusion decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mercury_engines.models.families import SLIDING_BLOCK, Decoding
from mercury_engines.sampling import RUNGS

DIFFUSION_WEIGHTS = "diffusion.safetensors"
MAX_BLOCK_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class DiffusionConfig:
    """How to decode the trained weights. Only the first three fields are a part of their fingerprint."""

    digest: str
    """The SHA-256 of the file of trained weights."""
    mask_token_id: int
    block_size: int
    thresholds: Mapping[str, float]
    """By rung, the confidence above which a step fills in a mask that will not be edited."""
    steps: int | None = None
    """The most steps for each 32 tokens, at any rung."""
    is_merged: bool = False
    """The base already holds the trained weights, as it does after `mercury optimize`."""

    def __post_init__(self) -> None:
        if not all(0 <= self.thresholds[rung] <= 1 for rung in RUNGS):
            raise ValueError("each threshold must be from 0 to 1")
        for name in ("block_size", "steps"):
            if getattr(self, name) not in (None, *range(1, MAX_BLOCK_SIZE + 1)):
                raise ValueError(f"{name} must be from 1 to {MAX_BLOCK_SIZE}")

    @property
    def identity(self) -> bytes:
        return f"{self.digest} {self.mask_token_id} {self.block_size}".encode()

    def decoding(self, base: Decoding) -> Decoding:
        high, *lower = RUNGS
        own: dict[str, Any] = {
            "block_size": self.block_size,
            "mask_token_id": self.mask_token_id,
            "threshold": self.thresholds[high],
            "lower_thresholds": {rung: self.thresholds[rung] for rung in lower},
            "step_cap": self.steps,
        }
        return replace(SLIDING_BLOCK, stop_texts=base.stop_texts, **own)
