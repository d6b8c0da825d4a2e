"""Chooses the rung of each request with a deadline or a TPOT objective, and which others to pause for it.

A request is lowered when its own time runs short, or when others that are due as soon wait for its slot. It is
never lowered to speed up another in the same batch, so a hopeless request costs the others no quality.
"""

import math
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from mercury_engines.sampling import RUNGS
from mercury_serve.control.deadline_state import DeadlineState, QueueState
from mercury_serve.control.forecast import Forecast
from mercury_serve.control.lengths import Floats
from mercury_serve.control.outlook import Outlook

PAUSED_STEPS = 7
"""A paused request still takes one step after this many, so that it cannot starve."""
STEPS_BEFORE_RISING = 8
_MARGIN = 1.15  # A rung fits if the time left is this many times what it needs.
_MARGIN_TO_RISE = 1.45  # Rising needs more, or a request would flap between two rungs.
_MARGIN_TO_PAUSE = 1.5  # This is the largest margin, so that pausing comes before lowering.
_WORTHWHILE = 0.97  # If no rung fits, a lower one must cut the time to less than this share.
_CAUTION_STARTS, _CAUTION_FULL = 0.38, 0.46  # Shares of a request's time. See `_length_quantile`.
# This much delay is not counted as spent, since it would outweigh those shares of a short deadline.
_JITTER_SECONDS = 0.05
_CAUTIOUS_QUANTILE = 0.9
_DELIVERY_SECONDS = 0.01  # From the last step to the caller.
_EASE_PRIOR_TOKENS = 24.0
_COLUMNS = attrgetter("arrived", "best", "floor", "rung", "steps_at_rung", "expected")


class RungPlanner:
    """Plans each step for all such requests at once, in arrays of `[requests]`."""

    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        ladder = forecast.profile.ladder
        self._names = list(ladder.paces)
        self._stretch = np.array([ladder.lengths.get(name, 1.0) for name in self._names])
        # How much each rung's yield depends on the text. That of `instant` is set by its step cap alone.
        self._sensitivity = np.array([1 - RUNGS.index(name) / 3 for name in self._names])
        self._steps_paused = 0

    def plan(
        self, stepping: Sequence[DeadlineState], queue: QueueState, now: float
    ) -> set[DeadlineState]:
        """Updates `rung` in each request's state, and returns the requests to pause in this step."""
        timed = [state for state in stepping if state.is_paced]
        if not timed:
            return set()
        table = np.array(list(map(_COLUMNS, timed))).T
        arrived, best, floor, current, steps, expected = table
        outlook = Outlook(timed, self._forecast.lengths)

        num_strained = np.count_nonzero(current > best) + queue.size - len(stepping)
        strain = num_strained / queue.size if len(timed) > 1 else 0.0
        token_seconds = self._token_seconds(queue, len(stepping))
        worked = expected * np.take(token_seconds, best.astype(int))
        delay = np.clip(now - arrived - worked, 0.0, _JITTER_SECONDS)
        time_spent = (now - arrived - delay) / (outlook.deadline - arrived)
        # A looser rung may write a longer answer, so rungs are compared by the time to finish it.
        tokens = outlook.tokens_left(_length_quantile(time_spent, strain), self._stretch)
        left = outlook.seconds_left(tokens[:, 0], now + _DELIVERY_SECONDS)
        tokens *= self._queue_factors(queue, now + 2 * left)[:, None]  # [requests, rungs]
        # An answer that has yielded more tokens per step than usual is expected to go on doing so.
        ease = (outlook.generated + _EASE_PRIOR_TOKENS) / (expected + _EASE_PRIOR_TOKENS)
        tokens /= ease[:, None] ** self._sensitivity
        needed = tokens * token_seconds

        paused = set()
        if len(timed) < len(stepping):
            at_best = needed[np.arange(len(timed)), best.astype(int)]
            pressed = np.flatnonzero((at_best * _MARGIN_TO_PAUSE > left) & (left > 0))
            urgency = min((timed[row].priority for row in pressed), default=math.inf)
            paused = {state for state in stepping if state.may_pause_for(urgency)}
            needed = tokens * self._token_seconds(queue, len(stepping), len(paused))

        rungs = np.arange(len(self._names))
        highest = np.choose(steps < STEPS_BEFORE_RISING, [best, current])
        allowed = (rungs >= highest[:, None]) & (rungs <= floor[:, None])
        chosen = _best_that_fits(np.where(allowed, needed, np.inf), left, current)
        for row in np.flatnonzero(chosen != current).tolist():
            timed[row].rung, timed[row].steps_at_rung = int(chosen[row]), 0.0
        self._steps_paused = (self._steps_paused + 1) % (PAUSED_STEPS + 1) if paused else 0
        return paused if self._steps_paused else set()

    def _queue_factors(self, queue: QueueState, horizons: Floats) -> Floats:
        """Returns the factor by which each request must be early, to free its slot for those that wait.

        Only waiting requests that are due by its time in `horizons` count. Both arrays are `[requests]`.
        """
        slots = self._forecast.profile.max_sequences
        if queue.size <= slots:
            return np.ones_like(horizons)
        waiting = np.sort([state.due for state in queue.prefilling if state.last_step is None])
        competing = queue.size - len(waiting) + waiting.searchsorted(horizons)
        factors: Floats = np.maximum(1.0, competing / slots)
        return factors

    def _token_seconds(self, queue: QueueState, stepping: int, paused: int = 0) -> list[float]:
        """Returns each rung's time per token, in the batch that there will be once all prefill is done."""
        forecast = self._forecast
        size = max(1.0, min(forecast.profile.max_sequences, queue.size) - saved_by_pausing(paused))
        keys = queue.keys * size / stepping
        return [forecast.token_seconds(name, size, keys) * queue.slowdown for name in self._names]


def saved_by_pausing(sequences: int) -> float:
    """Returns by how many sequences the average step shrinks if this many are paused."""
    return sequences * PAUSED_STEPS / (PAUSED_STEPS + 1)


def _length_quantile(time_spent: Floats, strain: float) -> Floats:
    """Returns the quantile of the unknown length to plan for, from the share of time spent. Both `[requests]`.

    It starts at 0, since an answer that ends early in its time never needed lowering. When other requests are
    already lowered or waiting (`strain` is their share), there is no time to wait and see.
    """
    ramp = (time_spent - _CAUTION_STARTS) / (_CAUTION_FULL - _CAUTION_STARTS)
    return _CAUTIOUS_QUANTILE * np.minimum(np.maximum(ramp, strain), 1.0)


def _best_that_fits(needed: Floats, left: Floats, current: Floats) -> NDArray[np.intp]:
    """Returns the best rung that fits each request's time `left`, or else its fastest rung.

    `needed` is `[requests, rungs]`: the seconds for the rest of each answer. The other arrays are `[requests]`.
    """
    margins = np.where(np.arange(needed.shape[1]) < current[:, None], _MARGIN_TO_RISE, _MARGIN)
    fits = needed * margins <= left[:, None]
    fastest = needed * _WORTHWHILE <= needed.min(axis=1, keepdims=True)
    chosen: NDArray[np.intp] = (fits | fastest).argmax(axis=1)
    return chosen
