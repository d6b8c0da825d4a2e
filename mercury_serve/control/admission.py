"""Whether a replica should take a request, or refuse it while the caller can still go elsewhere."""

from typing import NamedTuple

from mercury_serve.control.deadline_state import DeadlineState, QueueState
from mercury_serve.control.forecast import Forecast
from mercury_serve.control.rungs import saved_by_pausing

_LENGTH_QUANTILE = 0.3  # Refused are only those that would be late even with a rather short answer.
_WAIT_MARGIN = 1.0  # Of its wait: arrivals with nearer deadlines will go ahead of it.


class Prospect(NamedTuple):
    """Seconds from now, for a request that would run at its fastest rung."""

    start: float
    end: float
    end_alone: float

    def misses(self, seconds: float) -> bool:
        """True if it cannot start in that time, or ends late with the load to blame for most of it.

        A request whose deadline is just too tight would gain nothing by retrying, so it is served.
        """
        return self.start > seconds or (
            self.end > seconds and self.end - self.end_alone > seconds / 2
        )


def prospect_of(state: DeadlineState, forecast: Forecast, crowd: QueueState) -> Prospect:
    rank = state.rank
    slots = forecast.profile.max_sequences
    running = crowd.size - len(crowd.unread)
    ahead = [
        other
        for other in crowd.unread
        if other.last_step is not None or other.rank <= rank
        if not other.gives_way or other.priority < state.priority
    ]
    length = usual = float(state.max_tokens)
    if not state.fills_limit:
        length = min(length, float(forecast.lengths.quantile(0.0, _LENGTH_QUANTILE)))
        usual = forecast.lengths.mean(usual)

    pausable = sum(t.last_step is not None and t.yields_to(state.priority) for t in crowd.untimed)
    batch = max(1.0, min(slots, running + len(ahead) + 1) - saved_by_pausing(pausable))
    keys = state.prompt_tokens + (crowd.keys / running * (batch - 1) if running else 0)
    rungs = list(forecast.rungs.paces)[state.best : state.floor + 1]
    per_token, rung = min((forecast.token_seconds(rung, batch, keys), rung) for rung in rungs)
    per_token *= crowd.stretch
    beside = forecast.step_seconds(rung, batch, keys) if running else 0.0
    for_prefill = forecast.prefill_seconds(sum(other.unread for other in ahead), beside)
    for_slot = max(0, running + len(ahead) + 1 - slots) * usual * per_token / slots
    wait = max(for_prefill, for_slot)
    start = wait + forecast.prefill_seconds(state.unread, beside)
    alone = forecast.prefill_seconds(state.unread) + length * forecast.token_seconds(
        rung, 1, state.prompt_tokens
    )
    return Prospect(start, start + _WAIT_MARGIN * wait + length * per_token, alone)
