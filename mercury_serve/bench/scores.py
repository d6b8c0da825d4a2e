"""Scores answers, with 95% confidence intervals."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

_Z = 1.96
_RESAMPLES = 2000
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")


class Estimate(NamedTuple):
    """A measured value and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def to_json(self) -> dict[str, float]:
        return {name: round(number, 4) for name, number in self._asdict().items()}


def final_number(text: str) -> Decimal | None:
    """Returns the number after GSM8K's `####` marker if there is one, and otherwise the last number."""
    _, marker, after = text.rpartition("####")
    numbers = _NUMBER.findall(after)[:1] if marker else []
    numbers = numbers or _NUMBER.findall(text)[-1:]
    return Decimal(numbers[0].replace(",", "")) if numbers else None


def agreement(answer: str, reference: str) -> float:
    """Returns the share of both texts' words that match in order. It is 1 only for the same words."""
    return SequenceMatcher(None, answer.split(), reference.split(), autojunk=False).ratio()


def proportion(successes: Sequence[bool]) -> Estimate:
    """Returns the share of successes with Wilson's interval, which stays accurate near 0 and 1."""
    count, share = len(successes), sum(successes) / len(successes)
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    deviation = math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    margin = _Z * deviation / (1 + _Z**2 / count)
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin))


def mean(marks: Sequence[float]) -> Estimate:
    is_binary = all(isinstance(mark, bool) for mark in marks)
    return proportion(list(map(bool, marks))) if is_binary else ratio(marks, [1] * len(marks))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Returns the ratio of the two sums, with a bootstrap interval over the rows."""
    rows = np.random.default_rng(0).integers(len(numerators), size=(_RESAMPLES, len(numerators)))
    resampled = np.array(numerators)[rows].sum(1) / np.array(denominators)[rows].sum(1)
    low, high = np.percentile(resampled, (2.5, 97.5))
    return Estimate(sum(numerators) / sum(denominators), float(low), float(high))
