"""Predicts whether a new request would be late, so that it is refused while its caller can go elsewhere."""

from typing import NamedTuple

from mercury_serve.control.deadline_state import DeadlineState, QueueState
from mercury_serve.control.forecast import Forecast
from mercury_serve.control.rung_planner import saved_by_pausing

SHORT_ANSWER, _LONG_ANSWER = 0.3, 0.9  # Quantiles of the lengths.
_MEMORY_REQUESTS = 20
_FULL_OVERLOAD = 0.5  # As a share of the recent answers that did not fit.
_WAIT_MARGIN = 1.0  # A share of the wait, added since arrivals with nearer deadlines will go first.


class Caution:
    """Chooses the length that admission plans for, by how many recent answers did not fit their deadlines.

    An overload fills the batch until the planned answer only just fits, so that all longer ones are late.
    """

    def __init__(self) -> None:
        self._failed = 0.0

    def observe(self, has_failed: bool) -> None:
        self._failed += (has_failed - self._failed) / _MEMORY_REQUESTS

    @property
    def quantile(self) -> float:
        overload = min(1.0, self._failed / _FULL_OVERLOAD)
        return SHORT_ANSWER + overload * (_LONG_ANSWER - SHORT_ANSWER)


class PredictedTimes(NamedTuple):
    """A request's first and last token, in seconds from now, and its seconds per token, at its fastest rung."""

    start: float
    end: float
    tpot: float


class Prognosis(NamedTuple):
    """A request's times with the replica's load as it is, and with none."""

    loaded: PredictedTimes
    alone: PredictedTimes

    @property
    def is_bound_by_decoding(self) -> bool:
        """Whether the answer's length counts for more than its prefill and its wait."""
        return self.loaded.end > 2 * (1 + _WAIT_MARGIN) * self.loaded.start

    def lateness(self, allowed: PredictedTimes) -> float:
        """Returns the largest share of any objective that the request would use. Above 1, it misses one."""
        pairs = zip(self.loaded, allowed, strict=True)
        return max(own / max(limit, 1e-9) for own, limit in pairs)

    def is_hopeless(self, allowed: PredictedTimes) -> bool:
        """Whether the request cannot start before its deadline, or would miss an objective because of load.

        A request whose objective is just too tight would gain nothing by retrying, so it is served.
        """
        each = zip(self.loaded[:2], self.alone[:2], allowed[:2], strict=True)
        is_crowded_out = any(own > limit and own - alone > limit / 2 for own, alone, limit in each)
        is_slowed = self.alone.tpot <= allowed.tpot < self.loaded.tpot
        return is_crowded_out or is_slowed or self.loaded.start > allowed.end


def allowed_times(state: DeadlineState, now: float) -> PredictedTimes:
    return PredictedTimes(state.first_token_by - now, state.deadline - now, state.tpot)


def predict_times(
    state: DeadlineState, forecast: Forecast, queue: QueueState, quantile: float = SHORT_ANSWER
) -> Prognosis:
    """An answer of unknown length is taken to end at this `quantile` of the lengths."""
    rank = state.rank
    slots = forecast.profile.max_sequences
    running = queue.size - len(queue.prefilling)
    ahead = [
        other
        for other in queue.prefilling
        if other.last_step is not None or other.rank <= rank
        if other is not state
        if not other.is_throttled or other.priority < state.priority
    ]
    length = mean_length = float(state.max_tokens)
    if not state.has_known_length:
        length = min(length, float(forecast.lengths.quantile(0.0, quantile)))
        mean_length = forecast.lengths.mean(mean_length)

    pausable = sum(
        s.last_step is not None and s.may_pause_for(state.priority) for s in queue.without_objective
    )
    batch = max(1.0, min(slots, running + len(ahead) + 1) - saved_by_pausing(pausable))
    keys = state.prompt_tokens + (queue.keys / running * (batch - 1) if running else 0)
    rungs = list(forecast.profile.ladder.paces)[state.best : state.floor + 1]
    per_token, rung = min((forecast.token_seconds(rung, batch, keys), rung) for rung in rungs)
    length = max(1.0, length - state.generated)
    per_token *= queue.slowdown
    shared_step = forecast.step_seconds(rung, batch, keys) if running else 0.0
    prefill_wait = forecast.prefill_seconds(sum(other.prefill_left for other in ahead), shared_step)
    slot_wait = max(0, running + len(ahead) + 1 - slots) * mean_length * per_token / slots
    wait = max(prefill_wait / queue.time_share, slot_wait)
    start = wait + forecast.prefill_seconds(state.prefill_left, shared_step) / queue.time_share
    loaded = PredictedTimes(start, start + _WAIT_MARGIN * wait + length * per_token, per_token)
    prefill = forecast.prefill_seconds(state.prefill_left)
    fastest = min(forecast.token_seconds(name, 1, state.prompt_tokens) for name in rungs)
    return Prognosis(loaded, PredictedTimes(prefill, prefill + length * fastest, fastest))
