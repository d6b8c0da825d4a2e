"""What a pass of the model costs on this replica."""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class CostModel:
    """Measured when a replica starts. Decisions use only its ratios, which survive a noisy machine."""

    positions: tuple[int, ...]
    """Rising, and at least two."""
    seconds: tuple[float, ...]
    """A pass over that many positions with no cached keys."""
    seconds_per_key: float

    def pass_seconds(self, positions: float, keys: int) -> float:
        """Linear between measured widths, and along the last stretch beyond them."""
        upper = min(max(1, bisect_left(self.positions, positions)), len(self.positions) - 1)
        (left, right), (low, high) = (
            self.positions[upper - 1 : upper + 1],
            self.seconds[upper - 1 : upper + 1],
        )
        return (
            low + (high - low) * (positions - left) / (right - left) + keys * self.seconds_per_key
        )
