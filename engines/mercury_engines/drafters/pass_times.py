"""Estimates what a drafter's passes take, so that it runs only when it is worth its time."""

from collections import Counter

_DECAY = 0.9
RETURN_RATE = 0.002
"""In each step an estimate drifts back by this share, or one bad spell would turn a drafter off for good."""
_TRIALS = 3  # On a GPU, the first two passes of a shape compile kernels and capture a graph.


class PassTimes:
    """Running averages of seconds, by the bit length of the number of sequences in a pass."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._passes: Counter[int] = Counter()

    def expected(self, sequences: int = 1) -> float:
        """A size costs nothing until it has been tried a few times."""
        size = sequences.bit_length()
        return self._seconds[size] if self._passes[size] >= _TRIALS else 0.0

    def record(self, seconds: float, sequences: int = 1) -> None:
        size = sequences.bit_length()
        usual = self._seconds.get(size, seconds)
        self._passes[size] += 1
        if self._passes[size] <= _TRIALS:
            self._seconds[size] = min(usual, seconds)
        else:
            self._seconds[size] = _DECAY * usual + (1 - _DECAY) * min(seconds, 2 * usual)

    def drift(self) -> None:
        self._seconds = {size: own * (1 - RETURN_RATE) for size, own in self._seconds.items()}
