"""Gives each request with a deadline its rung. Arrays have a row for each such request.

A request is lowered when its own time runs short, or when others that are due as soon wait for its
slot. It is never lowered to speed up one beside it, so a request that cannot be saved costs no quality.
"""

import math
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from mercury_serve.control.deadline_state import DeadlineState, QueueState
from mercury_serve.control.forecast import Forecast
from mercury_serve.control.lengths import Floats

PAUSED_STEPS = 7
"""Paused work still takes one step after this many."""
STEPS_BEFORE_RISING = 8
_MARGIN = 1.15  # A rung must fit the time that is left with this to spare.
_MARGIN_TO_RISE = 1.45  # And this to be gone back up to, or a request would swing between two.
_MARGIN_TO_PAUSE = 1.5  # The largest, so that pausing comes before lowering.
_WORTHWHILE = 0.97  # Where nothing fits, a lower rung is taken only if it is this much faster.
_TRUSTING_UNTIL, _WARY_FROM = 0.38, 0.46  # Shares of a request's time.
_JITTER_SECONDS = (
    0.05  # Not counted as spent, since it would outweigh those shares of a short deadline.
)
_WARY_QUANTILE = 0.9
_DELIVERY_SECONDS = 0.01  # From the last step to the caller.
_EASE_PRIOR_TOKENS = 24.0
_COLUMNS = attrgetter(
    "arrived", "deadline", "best", "floor", "rung", "steps_at_rung", "generated", "expected",
    "max_tokens", "fills_limit",
)  # fmt: skip


class RungPlanner:
    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        self._names = list(forecast.rungs.paces)
        # How much a rung's yield follows the text: the lowest is set by its cap, whatever is written.
        self._sensitivity = np.linspace(1, 0, len(self._names))
        self._steps_paused = 0

    def plan(
        self, stepping: Sequence[DeadlineState], crowd: QueueState, now: float
    ) -> set[DeadlineState]:
        """Sets each `rung`, and returns the requests that sit this step out."""
        timed = [state for state in stepping if state.deadline < math.inf]
        if not timed:
            return set()
        table = np.array(list(map(_COLUMNS, timed))).T
        arrived, deadline, best, floor, current, steps, generated, expected, limit, exact = table
        left = deadline - now - _DELIVERY_SECONDS

        num_strained = np.count_nonzero(current > best) + crowd.size - len(stepping)
        strain = num_strained / crowd.size if len(timed) > 1 else 0.0
        guess = self._forecast.lengths.quantile(
            generated, _caution((now - _JITTER_SECONDS - arrived) / (deadline - arrived), strain)
        )
        remaining: Floats = np.maximum(
            1.0, np.where(exact, limit, np.minimum(limit, guess)) - generated
        )
        remaining *= self._hurry(crowd, deadline + left)
        ease = (generated + _EASE_PRIOR_TOKENS) / (expected + _EASE_PRIOR_TOKENS)
        tokens = remaining[:, None] / ease[:, None] ** self._sensitivity
        needed = tokens * self._token_seconds(crowd, len(stepping))

        paused = set()
        if len(timed) < len(stepping):
            at_best = needed[np.arange(len(timed)), best.astype(int)]
            pressed = np.flatnonzero((at_best * _MARGIN_TO_PAUSE > left) & (left > 0))
            urgency = min((timed[row].priority for row in pressed), default=math.inf)
            paused = {state for state in stepping if state.yields_to(urgency)}
            needed = tokens * self._token_seconds(crowd, len(stepping), len(paused))

        rungs = np.arange(len(self._names))
        highest = best + (current - best) * (steps < STEPS_BEFORE_RISING)
        allowed = (rungs >= highest[:, None]) & (rungs <= floor[:, None])
        chosen = _best_that_fits(np.where(allowed, needed, np.inf), left, current)
        for row in np.flatnonzero(chosen != current).tolist():
            timed[row].rung, timed[row].steps_at_rung = int(chosen[row]), 0.0
        self._steps_paused = (self._steps_paused + 1) % (PAUSED_STEPS + 1) if paused else 0
        return paused if self._steps_paused else set()

    def _hurry(self, crowd: QueueState, horizons: Floats) -> Floats | float:
        """By what factor each must be early, to leave its slot to those that are due by its horizon."""
        slots = self._forecast.profile.max_sequences
        if crowd.size <= slots:
            return 1.0
        waiting = np.sort([state.deadline for state in crowd.unread if state.last_step is None])
        factors: Floats = np.maximum(
            1.0, (crowd.size - len(waiting) + waiting.searchsorted(horizons)) / slots
        )
        return factors

    def _token_seconds(
        self, crowd: QueueState, num_stepping: int, num_paused: int = 0
    ) -> list[float]:
        """By rung, in the batch that there will be once the prompts in hand are read."""
        size = min(self._forecast.profile.max_sequences, crowd.size) - saved_by_pausing(num_paused)
        size = max(1.0, size)
        keys = crowd.keys * size / num_stepping
        return [
            self._forecast.token_seconds(name, size, keys) * crowd.stretch for name in self._names
        ]


def saved_by_pausing(sequences: int) -> float:
    """By how many sequences the average step shrinks."""
    return sequences * PAUSED_STEPS / (PAUSED_STEPS + 1)


def _caution(time_spent: Floats, strain: float) -> Floats:
    """Which quantile of the unknown length to plan for.

    At first it is none: an answer that ends early in its time never needed lowering. When
    others are lowered or waiting already (`strain` is their share), time is too dear to wait and see.
    """
    ramp = (time_spent - _TRUSTING_UNTIL) / (_WARY_FROM - _TRUSTING_UNTIL)
    return _WARY_QUANTILE * np.minimum(np.maximum(ramp, strain), 1.0)


def _best_that_fits(needed: Floats, left: Floats, current: Floats) -> NDArray[np.intp]:
    """Or else the fastest. `needed` is `[requests, rungs]`: seconds for the rest of each answer."""
    margins = np.where(np.arange(needed.shape[1]) < current[:, None], _MARGIN_TO_RISE, _MARGIN)
    fits = needed * margins <= left[:, None]
    fastest = needed * _WORTHWHILE <= needed.min(axis=1, keepdims=True)
    chosen: NDArray[np.intp] = (fits | fastest).argmax(axis=1)
    return chosen
