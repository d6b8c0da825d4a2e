"""A replica's controller: whom to admit, and in every step each sequence's width and rung."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mercury_engines.hooks import HIGH, Decision, SequenceStep, SequenceView, StepReport
from mercury_engines.sampling import is_below
from mercury_serve.control.admission import prospect_of
from mercury_serve.control.background import Background
from mercury_serve.control.cost import StepSize
from mercury_serve.control.deadline_state import PATIENCE_SECONDS, DeadlineState, QueueState
from mercury_serve.control.forecast import Forecast, Profile
from mercury_serve.control.routing import RoutingStats
from mercury_serve.control.rungs import RungPlanner
from mercury_serve.control.scaling import DemandMeter, Load
from mercury_serve.control.width import WidthController

_PREFILL_MEMORY_SECONDS = 2.0
_MOST_PREFILL_SHARE = 0.8
_IDLE_ALLOWANCE = 2.0
_ANY_WIDTH = 2**20
_TOKENS_FOR_PATIENCE = 4
_WARY, _SLACK_MARGIN = 0.9, 1.3  # Slack is what a long answer would leave, with this to spare.
_QUERIES_A_KEY_READ = 3  # An estimate: scoring a key so often costs as much as reading it.
_PAUSED = Decision(0, paused=True)
_IN_BACKGROUND = DeadlineState(
    id="", arrived=0, prompt_tokens=0, max_tokens=0
)  # Never paused or lowered.


class Controller:
    """The `StepPolicy` of a replica. `load` and `routing_stats` may be asked from another thread."""

    def __init__(self, profile: Profile, clock: Callable[[], float]) -> None:
        self.forecast = Forecast(profile)
        self._clock = clock
        self._names = list(profile.ladder.paces)
        self._planner = RungPlanner(self.forecast)
        self._lowered = [Decision(_ANY_WIDTH, 0.0, name) for name in self._names]
        self._width = WidthController(profile.cost)
        self._demand = DemandMeter()
        self.states: dict[str, DeadlineState] = {}
        self._unread: dict[str, DeadlineState] = {}
        self._untimed: dict[str, DeadlineState] = {}
        self.background = Background()
        self._keys = 0.0
        self._keys_a_position = 0.0
        self._prefill_share = 0.0
        self._last_step = clock()
        self._promoted: str | None = None

    def admit(self, state: DeadlineState) -> float | None:
        """None if the request is taken, and otherwise the seconds after which a retry may be."""
        now = self._clock()
        if not self.states:
            self._note_step(now, 0.0)
        self.count(state)
        self.background.last_live = now
        if state.deadline < math.inf:
            prospect = prospect_of(state, self.forecast, self._crowd())
            left = state.deadline - now
            # An idle replica has nothing to lose, and only running can correct a forecast that is too dark.
            is_hopeless = prospect.misses(left if self.states else _IDLE_ALLOWANCE * left)
            if is_hopeless and not state.has_begun:
                return min(prospect.end - left, self.backlog_seconds())
        else:
            self._untimed[state.id] = state
        self.states[state.id] = self._unread[state.id] = state
        return None

    def admit_background(self, state: DeadlineState, rows: float, due: float) -> None:
        """It is no part of the crowd, since it delays nobody."""
        if not (self.states or self.background.work):
            self._note_step(self._clock(), 0.0)
        state.unread = state.prompt_tokens - state.cached_tokens
        self.background.work[state.id] = rows * self._work_left(state), due

    def spare_positions(self, taken: int) -> int:
        cost, slack = (
            self.forecast.costs.model,
            self._slack(math.inf) if self.background.work else 0.0,
        )
        return self.background.spare_positions(
            cost, taken, self._keys_a_position, self._clock(), slack
        )

    def prefill_limit(self, request_id: str) -> float:
        """A long prompt with no deadline is read only as fast as the others' deadlines allow."""
        state, cost = self.states.get(request_id), self.forecast.costs.model
        if state is None or not state.gives_way:
            return math.inf
        keys = (state.prompt_tokens - state.unread) / _QUERIES_A_KEY_READ
        slack = self._slack(state.priority)
        # So that it ends, however long deadlines leave nothing.
        least = 1 + _TOKENS_FOR_PATIENCE * (self._clock() - state.arrived) / PATIENCE_SECONDS
        return max(least, slack / (cost.seconds_per_position + keys * cost.seconds_per_key))

    def count(self, state: DeadlineState) -> None:
        """Add a request to the demand, whether or not it is taken."""
        best, floor = (
            sum(not is_below(name, rung) for name in self._names) - 1
            for rung in (state.quality, state.min_quality)
        )
        state.best, state.rung, state.floor = best, best, max(best, floor)
        state.unread = state.prompt_tokens - state.cached_tokens
        is_long = state.unread > self.forecast.profile.chunk_size
        state.gives_way = is_long and state.deadline == math.inf
        self._demand.add(self._clock(), self._work_left(state))

    def finish(self, request_id: str, ended: bool = False) -> None:
        """`ended` is true for an answer that came to its own end."""
        self._unread.pop(request_id, None)
        self._untimed.pop(request_id, None)
        self.background.work.pop(request_id, None)
        state = self.states.pop(request_id, None)
        if state and state.generated and not state.fills_limit:
            self.forecast.lengths.observe(state.generated, ended)

    def has_time(self, request_id: str, tokens: int) -> bool:
        """Whether a request could write so many tokens again at full quality, and still be in time."""
        if request_id in self.background.work:
            return True
        state, forecast = self.states[request_id], self.forecast
        size = min(len(self.states), forecast.profile.max_sequences)
        length = self._expected_length(state)
        again = (1 + tokens) * forecast.token_seconds(HIGH, size, self._keys)
        rest = max(0, length - state.generated) * forecast.token_seconds(
            self._names[state.floor], size, self._keys
        )
        return self._clock() + again + rest < state.deadline

    def rewind(self, request_id: str, generated: int) -> None:
        """A request has gone back to `generated` tokens."""
        if state := self.states.get(request_id):
            state.expected += generated - state.generated
            state.generated = generated

    def expired(self) -> list[str]:
        """Requests whose time ran out before they started."""
        now = self._clock()
        unstarted = (t for t in self._unread.values() if t.last_step is None and not t.has_begun)
        return [t.id for t in unstarted if t.deadline < now]

    def starving(self) -> str | None:
        """A request to put first. One at a time, so that a backlog cannot undo the priorities."""
        if self._promoted in self.states:
            return None
        since = self._clock() - PATIENCE_SECONDS
        overdue = (t.id for t in self.states.values() if (t.last_step or t.arrived) < since)
        self._promoted = next(overdue, None)
        return self._promoted

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        states = [self.states.get(sequence.request_id, _IN_BACKGROUND) for sequence in sequences]
        self._keys = sum([sequence.num_cached for sequence in sequences])
        live = [t for t in states if t is not _IN_BACKGROUND] if self.background.work else states
        paused = self._planner.plan(live, self._crowd(), self._clock())
        drafts, min_confidence = self._width.plan(len(sequences), int(self._keys))
        usual = {
            (width, rung): Decision(width if drafts else 0, min_confidence, rung)
            for width, rung in {(view.max_width, view.rung) for view in sequences}
        }
        return [
            _PAUSED
            if state in paused
            else self._lowered[state.rung]
            if state.rung > state.best
            else usual[view.max_width, view.rung]
            for view, state in zip(sequences, states, strict=True)
        ]

    def observe(self, report: StepReport) -> None:
        now = self._clock()
        self.forecast.costs.observe(StepSize.of(report), now - self._last_step)
        self.background.observe(report, self.forecast.costs.model, now - self._last_step, now)
        self._width.observe(report)
        self._keys_a_position = report.keys / max(1, report.positions)
        self.advance(report.sequences)

    def advance(self, steps: Iterable[SequenceStep]) -> None:
        """Record what sequences have done since the last call."""
        now, paces = self._clock(), self.forecast.rungs.paces
        totals: defaultdict[str, list[tuple[float, ...]]] = defaultdict(list)
        prefill, others_waited = 0.0, False
        for request_id, rung, tokens, positions, rows, count in steps:
            if (state := self.states.get(request_id)) is None:
                continue
            state.last_step = now
            state.generated += tokens
            if request_id in self._unread:
                read = state.unread if rung else min(state.unread, positions)
                state.unread -= read
                prefill += 0 if state.gives_way else read
                # A first step also reads the end of the prompt, so it is no measure of its rung.
                if rung:
                    state.expected += tokens
                    del self._unread[request_id]
            elif rung:
                others_waited = True
                state.steps_at_rung += count
                state.expected += count * paces[rung].tokens if rung in paces else tokens
                totals[rung].append((count, tokens, positions, rows))
        for rung in totals.keys() & paces.keys():
            self.forecast.rungs.observe(rung, *map(sum, zip(*totals[rung], strict=True)))
        self._note_step(now, self.forecast.prefill_seconds(prefill) if others_waited else 0.0)

    def backlog_seconds(self) -> float:
        """The work in hand, at the quality that was asked for."""
        states = list(self.states.values())
        sample = states[:: 1 + len(states) // 16]
        return sum(map(self._work_left, sample)) * len(states) / len(sample) if sample else 0.0

    def load(self) -> Load:
        now = self._clock()
        demand = self._demand.rate(now) + self.background.demand(now)
        return Load(demand, self.backlog_seconds(), len(self.states) + len(self.background.work))

    def routing_stats(self) -> RoutingStats:
        forecast, slots = self.forecast, self.forecast.profile.max_sequences
        context = self._keys / max(1, min(slots, len(self.states)))
        alone = forecast.token_seconds(HIGH, 1, context)
        full = forecast.token_seconds(HIGH, slots, slots * context)
        return RoutingStats(
            requests=len(self.states),
            prefill_tokens=sum(state.unread for state in list(self._unread.values())),
            prompt_token_seconds=forecast.prefill_seconds(1),
            token_seconds=alone,
            token_seconds_per_request=(full - alone) / (slots - 1) if slots > 1 else alone,
            answer_tokens=float(forecast.lengths.quantile(0.0, 0.5)),
        )

    def _slack(self, priority: float) -> float:
        """Seconds that each step may gain, with no deadline of that priority or a sooner one missed."""
        now, forecast = self._clock(), self.forecast
        timed = [
            t
            for t in self.states.values()
            if now < t.deadline < math.inf and t.priority <= priority
        ]
        if not timed:
            return math.inf
        deadline, generated, limit, unread = np.array(
            [(t.deadline, t.generated, t.max_tokens, t.unread) for t in timed]
        ).T
        guess = np.where(
            [t.fills_limit for t in timed], limit, forecast.lengths.quantile(generated, _WARY)
        )
        pace = max(1.0, forecast.rungs.paces[HIGH].tokens)
        steps = 1 + np.maximum(0, np.minimum(limit, guess) - generated) / pace
        size = min(len(self.states), forecast.profile.max_sequences)
        needed = steps * forecast.step_seconds(
            HIGH, size, self._keys
        ) + unread * forecast.prefill_seconds(1)
        return max(0.0, float(((deadline - now - _SLACK_MARGIN * needed) / steps).min()))

    def _crowd(self) -> QueueState:
        stretch = 1 / (1 - self._prefill_share)
        return QueueState(
            len(self.states), self._keys, self._unread.values(), self._untimed.values(), stretch
        )

    def _note_step(self, now: float, prefill_seconds: float) -> None:
        elapsed, self._last_step = max(1e-9, now - self._last_step), now
        weight = -math.expm1(-elapsed / _PREFILL_MEMORY_SECONDS)
        share = self._prefill_share + weight * (
            min(1.0, prefill_seconds / elapsed) - self._prefill_share
        )
        self._prefill_share = min(_MOST_PREFILL_SHARE, share)

    def _expected_length(self, state: DeadlineState) -> float:
        if state.fills_limit:
            return state.max_tokens
        return self.forecast.lengths.mean(state.max_tokens)

    def _work_left(self, state: DeadlineState) -> float:
        length = self._expected_length(state)
        left = max(length - state.generated, 0 if state.fills_limit else length / 2)
        context = state.prompt_tokens + state.generated
        return self.forecast.work(state.unread, context, left, self._names[state.best])
