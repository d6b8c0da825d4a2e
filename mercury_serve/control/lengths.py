"""Learns how long answers are. `max_tokens` says little about that, since it is often far too high.

An answer that was cut off shows only that it would have been longer, so this is a survival estimate. For each
bin of lengths, it keeps the share of the answers reaching that bin which end in it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_EDGES = np.concatenate([np.arange(0.0, 16, 4), np.geomspace(16, 2**20, 65)])
_WIDTHS = np.diff(_EDGES)
# The prior has a median near 100 tokens and a long tail, and weighs as much as half an answer.
_PRIOR_SHARES, _PRIOR_ANSWERS = 1 - ((240 + _EDGES[:-1]) / (240 + _EDGES[1:])) ** 2, 0.5
_MEMORY_ANSWERS = 500


class _Curves(NamedTuple):
    hazard: Floats
    """`[edges]`: minus the logarithm of the share of answers that are longer than each edge."""
    area: Floats
    """`[edges]`: the mean length, if answers were cut off at each edge."""


class AnswerLengths:
    """The distribution of the lengths of recent answers, in tokens."""

    def __init__(self) -> None:
        self._ended, self._reached = np.zeros((2, len(_WIDTHS)))
        self._seen = 0
        self._recent: list[tuple[float, bool]] = []
        self._curves = self._fit()

    def observe(self, length: float, ended: bool) -> None:
        """`ended` is false for an answer that reached its limit or was abandoned."""
        self._recent.append((length, ended))
        self._seen += 1
        if len(self._recent) < min(self._seen, _MEMORY_ANSWERS) // 10:
            return  # By now, one more answer changes too little to be worth a new fit.
        lengths, ends = np.array(self._recent).T
        fade, self._recent = np.exp(-len(lengths) / _MEMORY_ANSWERS), []
        endings = np.histogram(np.nextafter(lengths, 0), _EDGES, weights=ends)[0]
        covered = ((lengths[:, None] - _EDGES[:-1]) / _WIDTHS).clip(0, 1)  # [answers, bins]
        reached = np.where(ends[:, None], np.ceil(covered), covered).sum(0)
        self._ended, self._reached = fade * self._ended + endings, fade * self._reached + reached
        self._curves = self._fit()

    def quantile(self, generated: Floats | float, share: Floats | float) -> Floats:
        """Returns the length by which `share` of the answers that have reached `generated` tokens end.

        The arguments and the result are scalars or `[requests]`.
        """
        hazard = self._curves.hazard
        target = np.interp(generated, _EDGES, hazard) - np.log1p(-share)
        found: Floats = np.interp(target, hazard, _EDGES)
        return found

    def mean(self, limit: float) -> float:
        return float(np.interp(limit, _EDGES, self._curves.area))

    def _fit(self) -> _Curves:
        ending = (self._ended + _PRIOR_ANSWERS * _PRIOR_SHARES) / (self._reached + _PRIOR_ANSWERS)
        hazard = np.concatenate([[0.0], np.cumsum(-np.log1p(-ending))])
        area = np.cumsum(np.exp(-hazard[:-1]) * (1 - ending / 2) * _WIDTHS)
        return _Curves(hazard, np.concatenate([[0.0], area]))
