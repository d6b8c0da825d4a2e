"""Predicts whether a new request would be late, so that it is refused while its caller can go elsewhere."""

from typing import NamedTuple

from mercury_serve.control.deadline_state import DeadlineState, QueueState
from mercury_serve.control.forecast import Forecast
from mercury_serve.control.rung_planner import saved_by_pausing

_LENGTH_QUANTILE = 0.3  # A request is refused only if even a rather short answer would be late.
_WAIT_MARGIN = 1.0  # A share of the wait, added since arrivals with nearer deadlines will go first.


class PredictedTimes(NamedTuple):
    """When a request would start and end at its fastest rung, in seconds from now."""

    start: float
    end: float
    end_alone: float

    def misses(self, seconds: float) -> bool:
        """Whether the request cannot start within `seconds`, or would end late mostly because of load.

        A request whose deadline is just too tight would gain nothing by retrying, so it is served.
        """
        delay = self.end - self.end_alone
        return self.start > seconds or (self.end > seconds and delay > seconds / 2)


def predict_times(state: DeadlineState, forecast: Forecast, queue: QueueState) -> PredictedTimes:
    rank = state.rank
    slots = forecast.profile.max_sequences
    running = queue.size - len(queue.prefilling)
    ahead = [
        other
        for other in queue.prefilling
        if other.last_step is not None or other.rank <= rank
        if not other.is_throttled or other.priority < state.priority
    ]
    length = mean_length = float(state.max_tokens)
    if not state.has_known_length:
        length = min(length, float(forecast.lengths.quantile(0.0, _LENGTH_QUANTILE)))
        mean_length = forecast.lengths.mean(mean_length)

    pausable = sum(
        s.last_step is not None and s.may_pause_for(state.priority) for s in queue.without_deadline
    )
    batch = max(1.0, min(slots, running + len(ahead) + 1) - saved_by_pausing(pausable))
    keys = state.prompt_tokens + (queue.keys / running * (batch - 1) if running else 0)
    rungs = list(forecast.rungs.paces)[state.best : state.floor + 1]
    per_token, rung = min((forecast.token_seconds(rung, batch, keys), rung) for rung in rungs)
    per_token *= queue.slowdown
    shared_step = forecast.step_seconds(rung, batch, keys) if running else 0.0
    prefill_wait = forecast.prefill_seconds(sum(other.prefill_left for other in ahead), shared_step)
    slot_wait = max(0, running + len(ahead) + 1 - slots) * mean_length * per_token / slots
    wait = max(prefill_wait, slot_wait)
    start = wait + forecast.prefill_seconds(state.prefill_left, shared_step)
    end_alone = forecast.prefill_seconds(state.prefill_left)
    end_alone += length * forecast.token_seconds(rung, 1, state.prompt_tokens)
    return PredictedTimes(start, start + _WAIT_MARGIN * wait + length * per_token, end_alone)
