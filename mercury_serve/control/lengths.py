"""How long answers are, learnt from those that ended. `max_tokens` is only a limit, often a far one.

An answer that was cut off shows only that it would have been longer, so this is a survival estimate:
each stretch of lengths has a share of the answers that reach it which end in it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_EDGES = np.concatenate([np.arange(0.0, 16, 4), np.geomspace(16, 2**20, 65)])
_WIDTHS = np.diff(_EDGES)
# Before any traffic: a median near 100 tokens with a long tail, worth half an answer.
_PRIOR_SHARES, _PRIOR_ANSWERS = 1 - ((240 + _EDGES[:-1]) / (240 + _EDGES[1:])) ** 2, 0.5
_MEMORY = 500  # Answers.


class _Curves(NamedTuple):
    hazard: Floats
    """Minus the logarithm of the share of answers that pass each edge."""
    area: Floats
    """The mean length, if answers were cut at each edge."""


class Lengths:
    def __init__(self) -> None:
        self._ended, self._reached = np.zeros((2, len(_WIDTHS)))
        self._seen = 0
        self._recent: list[tuple[float, bool]] = []
        self._curves = self._fit()

    def observe(self, length: float, ended: bool) -> None:
        """`ended` is false for an answer that reached its limit or was abandoned."""
        self._recent.append((length, ended))
        self._seen += 1
        if len(self._recent) < min(self._seen, _MEMORY) // 10:  # One more changes little by then.
            return
        lengths, ends = np.array(self._recent).T
        fade, self._recent = np.exp(-len(lengths) / _MEMORY), []
        self._ended = (
            fade * self._ended + np.histogram(np.nextafter(lengths, 0), _EDGES, weights=ends)[0]
        )
        covered = ((lengths[:, None] - _EDGES[:-1]) / _WIDTHS).clip(0, 1)
        self._reached = fade * self._reached + np.where(
            ends[:, None], np.ceil(covered), covered
        ).sum(0)
        self._curves = self._fit()

    def quantile(self, generated: Floats | float, share: Floats | float) -> Floats:
        """The length that `share` of the answers which have come this far end by."""
        hazard = self._curves.hazard
        found: Floats = np.interp(
            np.interp(generated, _EDGES, hazard) - np.log1p(-share), hazard, _EDGES
        )
        return found

    def mean(self, limit: float) -> float:
        return float(np.interp(limit, _EDGES, self._curves.area))

    def _fit(self) -> _Curves:
        ending = (self._ended + _PRIOR_ANSWERS * _PRIOR_SHARES) / (self._reached + _PRIOR_ANSWERS)
        hazard = np.concatenate([[0.0], np.cumsum(-np.log1p(-ending))])
        area = np.cumsum(np.exp(-hazard[:-1]) * (1 - ending / 2) * _WIDTHS)
        return _Curves(hazard, np.concatenate([[0.0], area]))
