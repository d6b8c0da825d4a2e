"""Learns how often a step fills in each position of its block, so that it computes only those that pay."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from mercury_engines.hooks import Decision

_FIRST_GUESS_STEPS, _MEMORY_STEPS = 10, 100
_RETURN_RATE = 0.001
"""In each step the rate of a position that is left out drifts up by this, so that it is tried again."""


class FillRates:
    """Running averages by rung, and by distance from the first mask. They start at 1."""

    def __init__(self) -> None:
        self._rates: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._counts: Counter[tuple[str, int]] = Counter()

    def width(self, decision: Decision, most: int, others: int) -> int:
        """Returns the number of positions, from the first mask on, that yields the most tokens for its time.

        The step also computes `others` positions, whatever its width. Time is counted in autoregressive steps,
        and each token that is filled in takes one more position to enter the KV cache.
        """
        rates, tokens, rate = self._rates[decision.rung], [1.0], 1.0
        for distance in range(1, most):
            # A position that has not been tried is taken to do as well as the one before it.
            rate = rates.get(distance, rate)
            tokens.append(tokens[-1] + rate)
        price = sum(map(decision.price, range(most))) / most
        best = max(
            range(most), key=lambda at: tokens[at] / (1 + price * (others + at + tokens[at] - 1))
        )
        if best + 1 in rates:
            rates[best + 1] = min(1.0, rates[best + 1] + _RETURN_RATE)
        return best + 1

    def observe(self, rung: str, predicted: Sequence[int], still_masked: Collection[int]) -> None:
        """A step of any width fills in one mask, so only the further ones count."""
        rates, filled = self._rates[rung], [at for at in predicted if at not in still_masked]
        for offset in predicted[1:]:
            rate = rates.get(distance := offset - predicted[0], 1.0)
            self._counts[rung, distance] += 1
            rates[distance] = rate + ((offset in filled[1:]) - rate) * self._weight(rung, distance)

    def take_back(self, rung: str, distances: Iterable[int]) -> None:
        """Notes that tokens which were filled in at these distances did not stay."""
        rates = self._rates[rung]
        for distance in filter(rates.__contains__, distances):
            rates[distance] = max(0.0, rates[distance] - self._weight(rung, distance))

    def _weight(self, rung: str, distance: int) -> float:
        return 1 / min(_FIRST_GUESS_STEPS + self._counts[rung, distance], _MEMORY_STEPS)
