"""A replica's controller, which admits requests and gives each sequence its width and rung in every step."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from mercury_engines.hooks import HIGH, Decision, SequenceStep, SequenceView, StepPolicy, StepReport
from mercury_engines.sampling import is_below
from mercury_serve.control.admission import Caution, allowed_times, predict_times
from mercury_serve.control.background import BackgroundBudget
from mercury_serve.control.cost import StepSize
from mercury_serve.control.deadline_state import PATIENCE_SECONDS, DeadlineState, QueueState
from mercury_serve.control.forecast import Forecast, ReplicaProfile
from mercury_serve.control.outlook import Outlook
from mercury_serve.control.routing import RoutingStats
from mercury_serve.control.rung_planner import RungPlanner
from mercury_serve.control.scaling import DemandMeter, Load
from mercury_serve.control.width import WidthController

_PREFILL_MEMORY_SECONDS = 2.0
_MAX_PREFILL_SHARE = 0.8
# Beside another tenant's answer, a long prompt adds to a step this many times its length, or these seconds,
_PREFILL_STEPS, _LEAST_PREFILL_SECONDS = 2.0, 0.03
_PREFILL_MARGIN = 4.0  # unless it is due within this many times its own prefill.
_LEAST_OBJECTIVE_SECONDS = 0.001  # A shorter one means that the caller's own time has run out.
_ANY_WIDTH = 2**20
_TOKENS_PER_PATIENCE = 4  # What a throttled prefill gains per step for each `PATIENCE_SECONDS`.
_SLACK_QUANTILE, _SLACK_MARGIN = 0.9, 1.3  # Slack is what a long answer leaves, with this margin.
_QUERIES_PER_KEY_READ = 3  # An estimate: scoring a key this often costs as much as reading it.
_PAUSED = Decision(0, paused=True)
# Stands in for every batch row. Rows are never paused or lowered.
_IN_BACKGROUND = DeadlineState(id="", arrived=0, prompt_tokens=0, max_tokens=0)


class Controller(StepPolicy):
    """The `StepPolicy` of a replica. `load` and `routing_stats` may be called from another thread."""

    def __init__(
        self,
        profile: ReplicaProfile,
        clock: Callable[[], float],
        sibling: "Controller | None" = None,
    ) -> None:
        self.forecast = Forecast(profile)
        self._clock = clock
        self._rung_names = list(profile.ladder.paces)
        self._planner = RungPlanner(self.forecast)
        self._lowered = [Decision(_ANY_WIDTH, 0.0, name) for name in self._rung_names]
        self._width = WidthController(profile.cost)
        self._demand, self._outcomes, self._loss = DemandMeter(), DemandMeter(), DemandMeter()
        self._caution = Caution()
        self.sibling = sibling
        """The controller of another model that takes turns with this one, and leaves it `time_share`."""
        self.time_share = 1.0
        self.states: dict[str, DeadlineState] = {}
        self._prefilling: dict[str, DeadlineState] = {}
        self._without_objective: dict[str, DeadlineState] = {}
        self.background = BackgroundBudget()
        self._keys = 0.0
        self._keys_per_position = 0.0
        self._prefill_share = 0.0
        self._last_step = clock()
        self._promoted: str | None = None

    def admit(self, state: DeadlineState) -> float | None:
        """Returns None if the request is admitted, and otherwise the seconds to wait before a retry."""
        self.count(state)
        return self.enter(state)

    def enter(self, state: DeadlineState, may_refuse: bool = True) -> float | None:
        """Works like `admit`, for a request whose demand has been counted already."""
        now = self._clock()
        if not self.states:
            self._note_step(now, 0.0)
        self.prepare(state)
        self.background.last_live = now
        # A retry could find no replica freer than an idle one, and only running corrects a bad forecast.
        others = (
            each for each in self.states.values() if not state.group or each.group != state.group
        )
        is_spent = round(state.due - state.arrived, 6) < _LEAST_OBJECTIVE_SECONDS
        state.is_accepted |= next(others, None) is None and not is_spent
        if not state.has_objective:
            self._without_objective[state.id] = state
        elif may_refuse and not state.is_accepted:
            quantile = self._planned_quantile(state)
            predicted = predict_times(state, self.forecast, self.queue_state(), quantile)
            allowed = allowed_times(state, now)
            if predicted.is_hopeless(allowed):
                self._note_outcome(1.0)
                self._caution.observe(predicted.is_bound_by_decoding)
                late = max(
                    predicted.loaded.end - allowed.end, predicted.loaded.start - allowed.start
                )
                return min(late if late > 0 else math.inf, self.backlog_seconds())
        self.states[state.id] = self._prefilling[state.id] = state
        return None

    def _planned_quantile(self, state: DeadlineState) -> float:
        return self._caution.quantile

    def refuse(self, state: DeadlineState) -> None:
        """Counts a request that a full queue refused, since it is still demand."""
        self.count(state)
        if state.has_objective:
            self._note_outcome(1.0)

    def admit_background(self, state: DeadlineState, rows: float, due: float) -> None:
        """Admits a batch row that stands for `rows` rows. It delays nobody, so it is not part of the queue."""
        if not (self.states or self.background.work):
            self._note_step(self._clock(), 0.0)
        state.prefill_left = state.prompt_tokens - state.cached_tokens
        self.background.work[state.id] = rows * self._work_left(state), due

    def spare_positions(self, taken: int) -> int:
        """Returns how many positions batch rows may add to a step in which live requests have `taken` some."""
        cost, now = self.forecast.costs.model, self._clock()
        slack = self._slack(math.inf) if self.background.work else 0.0
        return self.background.spare_positions(cost, taken, self._keys_per_position, now, slack)

    def prefill_limit(self, request_id: str) -> float:
        """Returns how many prompt tokens the request may prefill in this step without making others late."""
        state, cost = self.states.get(request_id), self.forecast.costs.model
        if state is None:
            return math.inf
        seconds = self._beside_other_tenants(state)
        if state.is_throttled:
            seconds = min(seconds, self._slack(state.priority))
        keys = (state.prompt_tokens - state.prefill_left) / _QUERIES_PER_KEY_READ
        # The minimum grows, so that the prefill ends even if deadlines never leave any slack.
        minimum = 1 + _TOKENS_PER_PATIENCE * (self._clock() - state.arrived) / PATIENCE_SECONDS
        return max(minimum, seconds / (cost.seconds_per_position + keys * cost.seconds_per_key))

    def _beside_other_tenants(self, state: DeadlineState) -> float:
        """Returns the seconds that a long prompt may add to a step in which another tenant is answered."""
        forecast, chunk_size = self.forecast, self.forecast.profile.chunk_size
        others = (each for each in self.states.values() if each.tenant != state.tenant)
        if not any(s.prefill_left <= chunk_size and s.priority <= state.priority for s in others):
            return math.inf
        if state.due < self._clock() + _PREFILL_MARGIN * forecast.prefill_seconds(
            state.prefill_left
        ):
            return math.inf
        size = min(len(self.states) - len(self._prefilling), forecast.profile.max_sequences)
        step = forecast.step_seconds(HIGH, max(1, size), self._keys)
        return max(_LEAST_PREFILL_SECONDS, _PREFILL_STEPS * step)

    def count(self, state: DeadlineState) -> None:
        """Adds a request's work to the demand, whether or not it is admitted."""
        self.prepare(state)
        state.asked_score = self.forecast.profile.ladder.quality[self._rung_names[state.best]]
        self._demand.add(self._clock(), self._work_left(state))

    def prepare(self, state: DeadlineState) -> None:
        """Fills in a request's rungs and prefill."""
        best, floor = (
            sum(not is_below(name, rung) for name in self._rung_names) - 1
            for rung in (state.quality, state.min_quality)
        )
        state.best, state.rung, state.floor = best, best, max(best, floor)
        state.prefill_left = max(0, state.prompt_tokens + state.generated - state.cached_tokens)
        is_long = state.prefill_left > self.forecast.profile.chunk_size
        state.is_throttled = is_long and not state.has_objective

    def remove(self, request_id: str) -> DeadlineState | None:
        self._prefilling.pop(request_id, None)
        self._without_objective.pop(request_id, None)
        self.background.work.pop(request_id, None)
        return self.states.pop(request_id, None)

    def finish(self, request_id: str, ended: bool = False) -> None:
        """Forgets a request. `ended` is true if its answer ended by itself, and was not cut off."""
        if (state := self.remove(request_id)) and state.has_objective:
            has_missed = state.has_missed(self._clock())
            self._note_outcome(1.0 if has_missed else state.loss / max(1.0, state.generated))
            if state.generated and state.deadline < math.inf:
                self._caution.observe(self._clock() > state.deadline)
        if state and state.generated and not state.has_known_length:
            self.forecast.lengths.observe(state.generated, ended)

    def has_time(self, request_id: str, tokens: int) -> bool:
        """Whether a request could generate `tokens` tokens again at full quality, and still be on time."""
        if request_id in self.background.work:
            return True
        state, forecast = self.states[request_id], self.forecast
        size = min(len(self.states), forecast.profile.max_sequences)
        length = self._expected_length(state)
        again = (1 + tokens) * forecast.token_seconds(HIGH, size, self._keys)
        at_floor = forecast.token_seconds(self._rung_names[state.floor], size, self._keys)
        return self._clock() + again + max(0, length - state.generated) * at_floor < state.deadline

    def rewind(self, request_id: str, generated: int) -> None:
        """Records that a request has been rolled back to `generated` tokens."""
        if state := self.states.get(request_id):
            state.expected += generated - state.generated
            state.generated = generated

    def expired(self) -> list[str]:
        """Returns the ids of the requests whose deadline or TTFT objective passed before they started."""
        now = self._clock()
        waiting = (s for s in self._prefilling.values() if s.last_step is None)
        return [s.id for s in waiting if not s.is_accepted and s.due < now]

    def starving(self) -> str | None:
        """Returns a starved request to put first: one at a time, so that a backlog cannot undo priorities."""
        if self._promoted in self.states:
            return None
        since = self._clock() - PATIENCE_SECONDS
        overdue = (s.id for s in self.states.values() if (s.last_step or s.arrived) < since)
        self._promoted = next(overdue, None)
        return self._promoted

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        states = [self.states.get(sequence.request_id, _IN_BACKGROUND) for sequence in sequences]
        self._keys = sum([sequence.num_cached for sequence in sequences])
        live = [s for s in states if s is not _IN_BACKGROUND] if self.background.work else states
        paused = self._planner.plan(live, self.queue_state(), self._clock())
        decisions = []
        for usual, state in zip(
            self._width.decide(sequences, int(self._keys)), states, strict=True
        ):
            if state in paused:
                decisions.append(_PAUSED)
            elif state.rung > state.best and usual.prices:
                decisions.append(replace(usual, rung=self._rung_names[state.rung]))
            elif state.rung > state.best:
                decisions.append(self._lowered[state.rung])
            else:
                decisions.append(usual)
        return decisions

    def observe(self, report: StepReport) -> None:
        now = self._clock()
        seconds = now - max(self._last_step, (self.sibling or self)._last_step)
        self.forecast.costs.observe(StepSize.of(report), seconds)
        self.background.observe(report, self.forecast.costs.model, seconds, now)
        self._width.observe(report)
        self._keys_per_position = report.keys / max(1, report.positions)
        self.advance(report.sequences)

    def advance(self, steps: Sequence[SequenceStep]) -> None:
        """Records the progress that sequences have made since the last call."""
        now, size = self._clock(), sum(step.rung is not None for step in steps)
        paces, quality = self.forecast.rungs.paces(size), self.forecast.profile.ladder.quality
        totals: defaultdict[str, list[tuple[float, ...]]] = defaultdict(list)
        prefill, others_waited = 0.0, False
        for request_id, rung, tokens, positions, rows, count in steps:
            if (state := self.states.get(request_id)) is None:
                continue
            state.add_tokens(tokens, now)
            state.loss += tokens * max(0.0, state.asked_score - quality.get(rung or "", 1.0))
            if request_id in self._prefilling:
                prefilled = state.prefill_left if rung else min(state.prefill_left, positions)
                state.prefill_left -= prefilled
                prefill += 0 if state.is_throttled else prefilled
                # The first step at a rung also ends the prefill, so it is no measure of that rung.
                if rung:
                    state.expected += tokens
                    del self._prefilling[request_id]
            elif rung:
                others_waited = True
                state.steps_at_rung += count
                state.expected += count * paces[rung].tokens if rung in paces else tokens
                totals[rung].append((count, tokens, positions, rows))
        for rung in totals.keys() & paces.keys():
            self.forecast.rungs.observe(size, rung, *map(sum, zip(*totals[rung], strict=True)))
        self._note_step(now, self.forecast.prefill_seconds(prefill) if others_waited else 0.0)

    def backlog_seconds(self) -> float:
        """Estimates, from a sample, the work left in the live requests at the quality that they asked for."""
        states = list(self.states.values())
        sample = states[:: 1 + len(states) // 16]
        return sum(map(self._work_left, sample)) * len(states) / len(sample) if sample else 0.0

    def load(self) -> Load:
        now = self._clock()
        demand = self._demand.rate(now) + self.background.demand(now)
        requests, outcomes = len(self.states) + len(self.background.work), self._outcomes.rate(now)
        return Load(demand, self.backlog_seconds(), requests, outcomes, self._loss.rate(now))

    def work_by_rung(self, prompt_tokens: float, answer_tokens: float) -> dict[str, float]:
        """Returns the seconds that a request takes at each rung, as its share of a full batch."""
        work = self.forecast.work
        return {
            rung: work(prompt_tokens, prompt_tokens, answer_tokens, rung)
            for rung in self._rung_names
        }

    def routing_stats(self) -> RoutingStats:
        forecast, slots = self.forecast, self.forecast.profile.max_sequences
        context = self._keys / max(1, min(slots, len(self.states)))
        alone = forecast.token_seconds(HIGH, 1, context)
        full = forecast.token_seconds(HIGH, slots, slots * context)
        return RoutingStats(
            requests=len(self.states),
            prefill_tokens=sum(state.prefill_left for state in list(self._prefilling.values())),
            prompt_token_seconds=forecast.prefill_seconds(1),
            token_seconds=alone,
            token_seconds_per_request=(full - alone) / (slots - 1) if slots > 1 else alone,
            answer_tokens=float(forecast.lengths.quantile(0.0, 0.5)),
        )

    def _slack(self, priority: float) -> float:
        """Returns the seconds that each step may grow by, with no request at least this urgent made late."""
        now, forecast = self._clock(), self.forecast
        urgent = (s for s in self.states.values() if s.priority <= priority)
        timed = [s for s in urgent if s.has_objective and not s.has_missed(now)]
        if not timed:
            return math.inf
        outlook = Outlook(timed, forecast.lengths)
        size = min(len(self.states), forecast.profile.max_sequences)
        tokens = outlook.tokens_left(_SLACK_QUANTILE)
        steps = 1 + tokens / max(1.0, forecast.rungs.paces(size)[HIGH].tokens)
        step_seconds = forecast.step_seconds(HIGH, size, self._keys)
        prompt_seconds = forecast.prefill_seconds(1)
        needed = steps * step_seconds + [s.prefill_left * prompt_seconds for s in timed]
        slack = float(((outlook.seconds_left(tokens, now) - _SLACK_MARGIN * needed) / steps).min())
        for state in timed:
            if state.first_token_at is None:
                own = step_seconds + state.prefill_left * prompt_seconds
                slack = min(slack, state.first_token_by - now - _SLACK_MARGIN * own)
        return max(0.0, slack)

    def queue_state(self) -> QueueState:
        prefilling, without_objective = self._prefilling.values(), self._without_objective.values()
        slowdown = 1 / max(
            self.time_share - self._prefill_share, self.time_share * (1 - _MAX_PREFILL_SHARE)
        )
        return QueueState(
            len(self.states), self._keys, prefilling, without_objective, slowdown, self.time_share
        )

    def _note_outcome(self, loss: float) -> None:
        now = self._clock()
        self._outcomes.add(now, 1.0)
        self._loss.add(now, loss)

    def _note_step(self, now: float, prefill_seconds: float) -> None:
        """Updates the running share of time that decoding requests lose to the prefill of others."""
        elapsed, self._last_step = max(1e-9, now - self._last_step), now
        weight = -math.expm1(-elapsed / _PREFILL_MEMORY_SECONDS)
        change = weight * (min(1.0, prefill_seconds / elapsed) - self._prefill_share)
        self._prefill_share = min(_MAX_PREFILL_SHARE, self._prefill_share + change)

    def _expected_length(self, state: DeadlineState) -> float:
        limit = state.max_tokens
        return limit if state.has_known_length else self.forecast.lengths.mean(limit)

    def _work_left(self, state: DeadlineState) -> float:
        length = self._expected_length(state)
        left = max(length - state.generated, 0 if state.has_known_length else length / 2)
        context = state.prompt_tokens + state.generated
        rung = self._rung_names[state.best]
        return self.forecast.work(state.prefill_left, context, left, rung, state.tpot)
