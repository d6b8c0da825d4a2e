"""Models how long a step takes on this replica, from times taken at start-up and corrections learnt since."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple

from mercury_engines.hooks import StepReport

_LEARNING_RATE = 0.1
_MAX_LOG_ERROR = 0.7  # One stalled step must not rewrite the model.
_COHESION = 0.02  # Pulls the terms' corrections together. Noise would trade one term for another.


class StepSize(NamedTuple):
    """The size of a step. Predictions use averages, so the counts need not be whole."""

    sequences: float = 0.0
    positions: float = 0.0
    rows: float = 0.0
    """Rows of logits: the positions that need them."""
    keys: float = 0.0
    """Tokens in the KV cache, summed over the sequences."""

    @classmethod
    def of(cls, report: StepReport) -> "StepSize":
        rows = sum(step.rows for step in report.sequences)
        return cls(len(report.sequences), report.positions, rows, report.keys)


@dataclass(frozen=True)
class CostModel:
    """Predicts the seconds that a step takes from its size."""

    positions: tuple[int, ...]
    """The sizes of forward pass that were timed: at least two, in rising order."""
    seconds: tuple[float, ...]
    """The time of a forward pass of each size, with an empty KV cache and one row of logits."""
    seconds_per_key: float
    seconds_per_row: float = 0.0
    seconds_per_sequence: float = 0.0

    @property
    def seconds_per_position(self) -> float:
        """The cost of one more position in the largest forward pass."""
        return (self.seconds[-1] - self.seconds[-2]) / (self.positions[-1] - self.positions[-2])

    def terms(self, size: StepSize) -> tuple[float, ...]:
        """Splits a step's time into its fixed cost and the costs of positions, keys, rows and sequences.

        The cost of positions is interpolated linearly between the timed sizes, and extrapolated beyond them.
        """
        upper = min(max(1, bisect_left(self.positions, size.positions)), len(self.positions) - 1)
        left, low = self.positions[upper - 1], self.seconds[upper - 1]
        slope = (self.seconds[upper] - low) / (self.positions[upper] - left)
        return (
            self.seconds[0],
            max(0.0, low + slope * (size.positions - left) - self.seconds[0]),
            size.keys * self.seconds_per_key,
            size.rows * self.seconds_per_row,
            size.sequences * self.seconds_per_sequence,
        )

    def step_seconds(self, size: StepSize) -> float:
        return sum(self.terms(size))

    def pass_seconds(self, positions: float, keys: int) -> float:
        """Returns the time of a forward pass in which every position needs logits."""
        return self.step_seconds(StepSize(0, positions, positions, keys))


class CostTracker:
    """Corrects a `CostModel` as steps are timed. Each term takes a step's error in proportion to its size."""

    def __init__(self, profile: CostModel) -> None:
        self._profile = self.model = profile
        self._log_scales = [0.0] * len(profile.terms(StepSize()))

    def observe(self, size: StepSize, seconds: float) -> None:
        terms = self.model.terms(size)
        total, mean = sum(terms), sum(self._log_scales) / len(self._log_scales)
        error = max(-_MAX_LOG_ERROR, min(_MAX_LOG_ERROR, math.log(max(seconds, 1e-9) / total)))
        gain = _LEARNING_RATE * error * total / sum(term * term for term in terms)
        self._log_scales = [
            log + gain * term + _COHESION * _LEARNING_RATE * (mean - log)
            for log, term in zip(self._log_scales, terms, strict=True)
        ]
        fixed, positions, keys, rows, sequences = map(math.exp, self._log_scales)
        profile, least = self._profile, self._profile.seconds[0]
        self.model = replace(
            profile,
            seconds=tuple(least * fixed + (each - least) * positions for each in profile.seconds),
            seconds_per_key=profile.seconds_per_key * keys,
            seconds_per_row=profile.seconds_per_row * rows,
            seconds_per_sequence=profile.seconds_per_sequence * sequences,
        )
