"""The rule that gives each request with a deadline its rung. Arrays have a row for each request.

A request is lowered for its own deadline alone, never for another's. So one that cannot be saved
costs the rest nothing, and under load just those that need it give up steps.
"""

import numpy as np
from numpy.typing import NDArray

from mercury_serve.control.lengths import Floats

_MARGIN = 1.15  # A rung must fit the time that is left with this to spare.
_MARGIN_TO_RISE = 1.45  # And this to be gone back up to, or a request would swing between two.
_WORTHWHILE = 0.97  # Where nothing fits, a lower rung is taken only if it is this much faster.
_TRUSTING_UNTIL, _WARY_FROM = 0.34, 0.42  # Shares of a request's time.
_WARY = 0.9


def caution(time_spent: Floats, strain: float) -> Floats:
    """Which quantile of the unknown length to plan for.

    At first it is none: an answer that ends within a third of its time never needed lowering. When
    others are being lowered already (`strain` is their share), time is too dear to wait and see.
    """
    ramp = (time_spent - _TRUSTING_UNTIL) / (_WARY_FROM - _TRUSTING_UNTIL)
    return _WARY * np.minimum(np.maximum(ramp, strain), 1.0)


def choose_rungs(
    needed: Floats, left: Floats, allowed: NDArray[np.bool_], current: Floats
) -> NDArray[np.intp]:
    """The best allowed rung that fits, and otherwise the fastest.

    `needed` is `[requests, rungs]`: the seconds that the rest of each answer would take.
    """
    margins = np.where(np.arange(needed.shape[1]) < current[:, None], _MARGIN_TO_RISE, _MARGIN)
    needed = np.where(allowed, needed, np.inf)
    fits = needed * margins <= left[:, None]
    fastest = needed * _WORTHWHILE <= needed.min(axis=1, keepdims=True)
    chosen: NDArray[np.intp] = (fits | fastest).argmax(axis=1)
    return chosen
