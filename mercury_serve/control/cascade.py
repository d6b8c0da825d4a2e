"""Decides which requests a draft model writes alone, which is the rung `instant` of a model that has one.

Only that rung saves arithmetic in a full batch. A request that would be late goes to the draft model at once,
and costs the large model no prefill. Any other stays until the draft model could only just finish it in time.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mercury_engines.hooks import HIGH, CascadePlan
from mercury_engines.sampling import INSTANT
from mercury_serve.control.admission import SHORT_ANSWER, allowed_times, predict_times
from mercury_serve.control.controller import Controller
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.control.outlook import Outlook
from mercury_serve.control.scaling import Load

_LENGTH_QUANTILE = 0.9
_MARGIN = 1.3  # On the draft model's time for the rest of an answer.
_MEMORY_SECONDS = 3.0  # Of the share of time that the draft model takes.
_SHARE = 0.5  # The share of the replica's time that a hand-over counts on for the draft model.
_LEAST_SHARE, _MOST_SHARE, _SHARE_MARGIN = 0.1, 0.85, 1.6


def controller_for(profile: ReplicaProfile, clock: Callable[[], float]) -> Controller:
    return (CascadeController if profile.draft else Controller)(profile, clock)


class CascadeController(Controller):
    """The large model's controller. `draft` is that of the draft model's step loop."""

    def __init__(self, profile: ReplicaProfile, clock: Callable[[], float]) -> None:
        super().__init__(profile, clock)
        assert profile.draft is not None
        self.sibling = self.draft = Controller(profile.draft, clock, sibling=self)
        self._moved: list[str] = []
        self.draft_share = _SHARE
        """The share of time that the draft model is to get while both models have work."""
        self._share_taken, self._shared_at = 0.0, clock()

    def admit(self, state: DeadlineState) -> float | None:
        self._share_time()
        if _asks_for_instant(state):
            self.draft.count(_for_draft(state))
        else:
            self.count(state)
            if not (_may_hand_over(state) and self._is_late_here(state)):
                return self.enter(state)
            _for_draft(state)
        self._moved.append(state.id)
        return self.draft.enter(state)

    def admit_background(self, state: DeadlineState, rows: float, due: float) -> None:
        if _asks_for_instant(state):
            self.draft.admit_background(_for_draft(state), rows, due)
        else:
            super().admit_background(state, rows, due)

    def plan_cascade(self) -> CascadePlan:
        self._share_time()
        for state in self._at_their_last_chance():
            self.remove(state.id)
            self.draft.enter(_for_draft(state), may_refuse=False)
            self._moved.append(state.id)
        self.draft_share = self._share_needed()
        moved, self._moved = [each for each in self._moved if each in self.draft.states], []
        return CascadePlan(self.draft, self.draft_share, moved)

    def finish(self, request_id: str, ended: bool = False) -> None:
        super().finish(request_id, ended)
        self.draft.finish(request_id, ended)

    def expired(self) -> list[str]:
        return super().expired() + self.draft.expired()

    def starving(self) -> str | None:
        return super().starving() or self.draft.starving()

    def load(self) -> Load:
        return Load(*map(sum, zip(super().load(), self.draft.load(), strict=True)))

    def work_by_rung(self, prompt_tokens: float, answer_tokens: float) -> dict[str, float]:
        drafted = self.draft.work_by_rung(prompt_tokens, answer_tokens)[HIGH]
        return super().work_by_rung(prompt_tokens, answer_tokens) | {INSTANT: drafted}

    def _planned_quantile(self, state: DeadlineState) -> float:
        """An answer that turns out long can still be on time, if the draft model may finish it."""
        return SHORT_ANSWER if _may_hand_over(state) else super()._planned_quantile(state)

    def _share_time(self) -> None:
        now = self._clock()
        weight = -math.expm1(min(0.0, self._shared_at - now) / _MEMORY_SECONDS)
        self._shared_at = now
        share = self.draft_share if self.draft.states else 0.0
        self._share_taken += weight * (share - self._share_taken)
        self.time_share = 1 - self._share_taken
        self.draft.time_share = _SHARE if self.states else 1.0

    def _share_needed(self) -> float:
        """Gives the draft model only what objectives need, since it wastes less in a larger batch."""
        states, forecast, now = list(self.draft.states.values()), self.draft.forecast, self._clock()
        if not states:
            return _SHARE
        queue, outlook = self.draft.queue_state(), Outlook(states, forecast.lengths)
        tokens = outlook.tokens_left(_LENGTH_QUANTILE)
        batch = min(queue.size, forecast.profile.max_sequences)
        per_token = forecast.token_seconds(HIGH, batch, queue.keys) * queue.size / batch
        prefill = forecast.prefill_seconds(sum(state.prefill_left for state in queue.prefilling))
        left = outlook.seconds_left(tokens, now + self._step_seconds())
        # A request that is late already must not take the time of those that are not.
        shares = np.where(
            left > 0,
            _SHARE_MARGIN * (prefill + tokens * per_token) / np.maximum(left, 1e-9),
            _SHARE,
        )
        is_urgent = any(
            not state.is_paced or (state.first_token_at is None and state.first_token_by < math.inf)
            for state in states
        )
        return min(_MOST_SHARE, max(float(shares.max()), _SHARE if is_urgent else _LEAST_SHARE))

    def _step_seconds(self) -> float:
        """Predicts the large model's next step, for which the draft model may have to wait."""
        queue, forecast = self.queue_state(), self.forecast
        backlog = min(
            sum(state.prefill_left for state in queue.prefilling), forecast.profile.chunk_size
        )
        size = min(queue.size, forecast.profile.max_sequences)
        return forecast.step_seconds(HIGH, size, queue.keys) + forecast.prefill_seconds(backlog)

    def _is_late_here(self, state: DeadlineState) -> bool:
        """Whether a request that has no token yet would miss an objective, and do better in the draft model."""
        allowed = allowed_times(state, self._clock())
        own = predict_times(state, self.forecast, self.queue_state()).lateness(allowed)
        if own <= 1:
            return False
        self.draft.prepare(trial := _for_draft(replace(state)))
        return (
            predict_times(trial, self.draft.forecast, self.draft.queue_state()).lateness(allowed)
            < own
        )

    def _at_their_last_chance(self) -> list[DeadlineState]:
        """Returns the requests that would be late here, and that the draft model must start on now."""
        states = list(filter(_may_hand_over, self.states.values()))
        if not states:
            return []
        now = self._clock()
        forecast = self.forecast
        drafts = self.draft.forecast
        queue = self.queue_state()
        size = min(queue.size, forecast.profile.max_sequences)
        # A step may pass before the next decision, and another before the draft model's turn.
        delay = 2 * self._step_seconds()
        outlook = Outlook(states, forecast.lengths)
        tokens = outlook.tokens_left(_LENGTH_QUANTILE)
        left = outlook.seconds_left(tokens, now)

        rungs = forecast.profile.ladder.paces
        fastest = min(forecast.token_seconds(rung, size, queue.keys) for rung in rungs)
        turns = [queue.size / size if state.last_step is None else 1 for state in states]
        own = tokens * turns * fastest * queue.slowdown
        own += [forecast.prefill_seconds(state.prefill_left) for state in states]
        company = len(self.draft.states) + 2
        batch = min(company, drafts.profile.max_sequences)
        per_token = drafts.token_seconds(HIGH, batch, batch * queue.keys / size) * company / batch
        unread = np.array(
            [s.prompt_tokens + s.generated - (s.draft_cached_tokens or 0) for s in states]
        )
        start = unread * drafts.prefill_seconds(1) / _SHARE
        drafted = start + tokens * per_token / _SHARE

        must_end = (own > np.maximum(left, drafted)) & (_MARGIN * drafted + delay >= left)
        must_start = now + _MARGIN * start + delay >= [state.first_token_by for state in states]
        return [
            state
            for state, ends, starts in zip(states, must_end, must_start, strict=True)
            if ends or (starts and state.first_token_at is None and self._is_late_here(state))
        ]


def _asks_for_instant(state: DeadlineState) -> bool:
    return state.quality == INSTANT and state.draft_cached_tokens is not None


def _may_hand_over(state: DeadlineState) -> bool:
    is_allowed = state.min_quality == INSTANT and state.draft_cached_tokens is not None
    return is_allowed and state.has_objective


def _for_draft(state: DeadlineState) -> DeadlineState:
    """Changes a state to be the draft model's, whose only rung is its own `high`."""
    state.quality = state.min_quality = HIGH
    state.cached_tokens = state.draft_cached_tokens or 0
    return state
