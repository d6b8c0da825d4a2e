"""What a step costs on this replica: a profile taken at its start, and corrections learnt since."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple

from mercury_engines.hooks import StepReport

_LEARNING_RATE = 0.1
_LARGEST_ERROR = 0.7  # As a logarithm. One stalled step must not rewrite the model.
_COHESION = 0.02  # Pulls the terms' corrections together, or noise would trade one for another.


class StepSize(NamedTuple):
    """The size of a step. Predictions use averages, so the counts need not be whole."""

    sequences: float = 0.0
    positions: float = 0.0
    rows: float = 0.0
    """Positions that need logits."""
    keys: float = 0.0
    """Cached keys, summed over the sequences."""

    @classmethod
    def of(cls, report: StepReport) -> "StepSize":
        rows = sum(step.rows for step in report.sequences)
        return cls(len(report.sequences), report.positions, rows, report.keys)


@dataclass(frozen=True)
class CostModel:
    positions: tuple[int, ...]
    """Rising, and at least two."""
    seconds: tuple[float, ...]
    """A pass over that many positions, with no cached keys and one row of logits."""
    seconds_per_key: float
    seconds_per_row: float = 0.0
    seconds_per_sequence: float = 0.0

    @property
    def seconds_per_position(self) -> float:
        """In a full pass."""
        return (self.seconds[-1] - self.seconds[-2]) / (self.positions[-1] - self.positions[-2])

    def terms(self, batch: StepSize) -> tuple[float, ...]:
        """The parts of a step's time. Positions are linear between measured widths, and beyond them."""
        upper = min(max(1, bisect_left(self.positions, batch.positions)), len(self.positions) - 1)
        left, low = self.positions[upper - 1], self.seconds[upper - 1]
        slope = (self.seconds[upper] - low) / (self.positions[upper] - left)
        return (
            self.seconds[0],
            max(0.0, low + slope * (batch.positions - left) - self.seconds[0]),
            batch.keys * self.seconds_per_key,
            batch.rows * self.seconds_per_row,
            batch.sequences * self.seconds_per_sequence,
        )

    def step_seconds(self, batch: StepSize) -> float:
        return sum(self.terms(batch))

    def pass_seconds(self, positions: float, keys: int) -> float:
        """A pass in which every position needs logits."""
        return self.step_seconds(StepSize(0, positions, positions, keys))


class CostTracker:
    """Scales each term of a profile by how the steps in which it weighed most turned out."""

    def __init__(self, profile: CostModel) -> None:
        self._profile = self.model = profile
        self._logs = [0.0] * len(profile.terms(StepSize()))

    def observe(self, batch: StepSize, seconds: float) -> None:
        terms = self.model.terms(batch)
        total, mean = sum(terms), sum(self._logs) / len(self._logs)
        error = max(-_LARGEST_ERROR, min(_LARGEST_ERROR, math.log(max(seconds, 1e-9) / total)))
        gain = _LEARNING_RATE * error * total / sum(term * term for term in terms)
        self._logs = [
            log + gain * term + _COHESION * _LEARNING_RATE * (mean - log)
            for log, term in zip(self._logs, terms, strict=True)
        ]
        profile, (fixed, positions, keys, rows, sequences) = (
            self._profile,
            map(math.exp, self._logs),
        )
        least = profile.seconds[0]
        self.model = replace(
            profile,
            seconds=tuple(least * fixed + (each - least) * positions for each in profile.seconds),
            seconds_per_key=profile.seconds_per_key * keys,
            seconds_per_row=profile.seconds_per_row * rows,
            seconds_per_sequence=profile.seconds_per_sequence * sequences,
        )
