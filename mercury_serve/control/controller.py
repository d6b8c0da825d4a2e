"""A replica's controller: whom to admit, and in every step each sequence's width and rung."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mercury_engines.hooks import HIGH, Decision, SequenceStep, SequenceView, StepReport
from mercury_engines.sampling import RUNGS
from mercury_serve.control.admission import prospect_of
from mercury_serve.control.background import Background
from mercury_serve.control.cost import Batch
from mercury_serve.control.deadline_state import PATIENCE_SECONDS, Crowd, Ticket
from mercury_serve.control.forecast import Forecast, Profile
from mercury_serve.control.routing import Outlook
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
_IN_BACKGROUND = Ticket(id="", arrived=0, prompt_tokens=0, max_tokens=0)  # Never paused or lowered.


class Controller:
    """The `StepPolicy` of a replica. `load` and `outlook` may be asked from another thread."""

    def __init__(self, profile: Profile, clock: Callable[[], float]) -> None:
        self.forecast = Forecast(profile)
        self._clock = clock
        self._names = list(profile.ladder.paces)
        self._planner = RungPlanner(self.forecast)
        self._lowered = [Decision(_ANY_WIDTH, 0.0, name) for name in self._names]
        self._width = WidthController(profile.cost)
        self._demand = DemandMeter()
        self.tickets: dict[str, Ticket] = {}
        self._unread: dict[str, Ticket] = {}
        self._untimed: dict[str, Ticket] = {}
        self.background = Background()
        self._keys = 0.0
        self._keys_a_position = 0.0
        self._prefill_share = 0.0
        self._last_step = clock()
        self._promoted: str | None = None

    def admit(self, ticket: Ticket) -> float | None:
        """None if the request is taken, and otherwise the seconds after which a retry may be."""
        now = self._clock()
        if not self.tickets:
            self._note_step(now, 0.0)
        self.count(ticket)
        self.background.last_live = now
        if ticket.deadline < math.inf:
            prospect = prospect_of(ticket, self.forecast, self._crowd())
            left = ticket.deadline - now
            # An idle replica has nothing to lose, and only running can correct a forecast that is too dark.
            is_hopeless = prospect.misses(left if self.tickets else _IDLE_ALLOWANCE * left)
            if is_hopeless and not ticket.has_begun:
                return min(prospect.end - left, self.backlog_seconds())
        else:
            self._untimed[ticket.id] = ticket
        self.tickets[ticket.id] = self._unread[ticket.id] = ticket
        return None

    def admit_background(self, ticket: Ticket, rows: float, due: float) -> None:
        """It is no part of the crowd, since it delays nobody."""
        if not (self.tickets or self.background.work):
            self._note_step(self._clock(), 0.0)
        ticket.unread = ticket.prompt_tokens - ticket.cached_tokens
        self.background.work[ticket.id] = rows * self._work_left(ticket), due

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
        ticket, cost = self.tickets.get(request_id), self.forecast.costs.model
        if ticket is None or not ticket.gives_way:
            return math.inf
        keys = (ticket.prompt_tokens - ticket.unread) / _QUERIES_A_KEY_READ
        slack = self._slack(ticket.priority)
        # So that it ends, however long deadlines leave nothing.
        least = 1 + _TOKENS_FOR_PATIENCE * (self._clock() - ticket.arrived) / PATIENCE_SECONDS
        return max(least, slack / (cost.seconds_per_position + keys * cost.seconds_per_key))

    def count(self, ticket: Ticket) -> None:
        """Add a request to the demand, whether or not it is taken."""
        usable = [RUNGS.index(name) for name in self._names]
        asked, lowest = (
            RUNGS.index(q) if q in RUNGS else 0 for q in (ticket.quality, ticket.min_quality)
        )
        # A rung that the ladder has dropped is no faster than the one above it.
        ticket.best = ticket.rung = sum(index <= asked for index in usable) - 1
        ticket.floor = max(ticket.best, sum(index <= lowest for index in usable) - 1)
        ticket.unread = ticket.prompt_tokens - ticket.cached_tokens
        is_long = ticket.unread > self.forecast.profile.chunk_size
        ticket.gives_way = is_long and ticket.deadline == math.inf
        self._demand.add(self._clock(), self._work_left(ticket))

    def finish(self, request_id: str, ended: bool = False) -> None:
        """`ended` is true for an answer that came to its own end."""
        self._unread.pop(request_id, None)
        self._untimed.pop(request_id, None)
        self.background.work.pop(request_id, None)
        ticket = self.tickets.pop(request_id, None)
        if ticket and ticket.generated and not ticket.fills_limit:
            self.forecast.lengths.observe(ticket.generated, ended)

    def has_time(self, request_id: str, tokens: int) -> bool:
        """Whether a request could write so many tokens again at full quality, and still be in time."""
        if request_id in self.background.work:
            return True
        ticket, forecast = self.tickets[request_id], self.forecast
        size = min(len(self.tickets), forecast.profile.max_sequences)
        length = self._expected_length(ticket)
        again = (1 + tokens) * forecast.token_seconds(HIGH, size, self._keys)
        rest = max(0, length - ticket.generated) * forecast.token_seconds(
            self._names[ticket.floor], size, self._keys
        )
        return self._clock() + again + rest < ticket.deadline

    def rewind(self, request_id: str, generated: int) -> None:
        """A request has gone back to `generated` tokens."""
        if ticket := self.tickets.get(request_id):
            ticket.expected += generated - ticket.generated
            ticket.generated = generated

    def expired(self) -> list[str]:
        """Requests whose time ran out before they started."""
        now = self._clock()
        unstarted = (t for t in self._unread.values() if t.last_step is None and not t.has_begun)
        return [t.id for t in unstarted if t.deadline < now]

    def starving(self) -> str | None:
        """A request to put first. One at a time, so that a backlog cannot undo the priorities."""
        if self._promoted in self.tickets:
            return None
        since = self._clock() - PATIENCE_SECONDS
        overdue = (t.id for t in self.tickets.values() if (t.last_step or t.arrived) < since)
        self._promoted = next(overdue, None)
        return self._promoted

    def decide(self, sequences: Sequence[SequenceView]) -> Sequence[Decision]:
        tickets = [self.tickets.get(sequence.request_id, _IN_BACKGROUND) for sequence in sequences]
        self._keys = sum([sequence.num_cached for sequence in sequences])
        live = [t for t in tickets if t is not _IN_BACKGROUND] if self.background.work else tickets
        paused = self._planner.plan(live, self._crowd(), self._clock())
        drafts, min_confidence = self._width.plan(len(sequences), int(self._keys))
        usual = {
            (width, rung): Decision(width if drafts else 0, min_confidence, rung)
            for width, rung in {(view.max_width, view.rung) for view in sequences}
        }
        return [
            _PAUSED
            if ticket in paused
            else self._lowered[ticket.rung]
            if ticket.rung > ticket.best
            else usual[view.max_width, view.rung]
            for view, ticket in zip(sequences, tickets, strict=True)
        ]

    def observe(self, report: StepReport) -> None:
        now = self._clock()
        self.forecast.costs.observe(Batch.of(report), now - self._last_step)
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
            if (ticket := self.tickets.get(request_id)) is None:
                continue
            ticket.last_step = now
            ticket.generated += tokens
            if request_id in self._unread:
                read = ticket.unread if rung else min(ticket.unread, positions)
                ticket.unread -= read
                prefill += 0 if ticket.gives_way else read
                # A first step also reads the end of the prompt, so it is no measure of its rung.
                if rung:
                    ticket.expected += tokens
                    del self._unread[request_id]
            elif rung:
                others_waited = True
                ticket.steps_at_rung += count
                ticket.expected += count * paces[rung].tokens if rung in paces else tokens
                totals[rung].append((count, tokens, positions, rows))
        for rung in totals.keys() & paces.keys():
            self.forecast.rungs.observe(rung, *map(sum, zip(*totals[rung], strict=True)))
        self._note_step(now, self.forecast.prefill_seconds(prefill) if others_waited else 0.0)

    def backlog_seconds(self) -> float:
        """The work in hand, at the quality that was asked for."""
        tickets = list(self.tickets.values())
        sample = tickets[:: 1 + len(tickets) // 16]
        return sum(map(self._work_left, sample)) * len(tickets) / len(sample) if sample else 0.0

    def load(self) -> Load:
        now = self._clock()
        demand = self._demand.rate(now) + self.background.demand(now)
        return Load(demand, self.backlog_seconds(), len(self.tickets) + len(self.background.work))

    def outlook(self) -> Outlook:
        forecast, slots = self.forecast, self.forecast.profile.max_sequences
        context = self._keys / max(1, min(slots, len(self.tickets)))
        alone = forecast.token_seconds(HIGH, 1, context)
        full = forecast.token_seconds(HIGH, slots, slots * context)
        return Outlook(
            requests=len(self.tickets),
            unread_tokens=sum(ticket.unread for ticket in list(self._unread.values())),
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
            for t in self.tickets.values()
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
        size = min(len(self.tickets), forecast.profile.max_sequences)
        needed = steps * forecast.step_seconds(
            HIGH, size, self._keys
        ) + unread * forecast.prefill_seconds(1)
        return max(0.0, float(((deadline - now - _SLACK_MARGIN * needed) / steps).min()))

    def _crowd(self) -> Crowd:
        stretch = 1 / (1 - self._prefill_share)
        return Crowd(
            len(self.tickets), self._keys, self._unread.values(), self._untimed.values(), stretch
        )

    def _note_step(self, now: float, prefill_seconds: float) -> None:
        elapsed, self._last_step = max(1e-9, now - self._last_step), now
        weight = -math.expm1(-elapsed / _PREFILL_MEMORY_SECONDS)
        share = self._prefill_share + weight * (
            min(1.0, prefill_seconds / elapsed) - self._prefill_share
        )
        self._prefill_share = min(_MOST_PREFILL_SHARE, share)

    def _expected_length(self, ticket: Ticket) -> float:
        if ticket.fills_limit:
            return ticket.max_tokens
        return self.forecast.lengths.mean(ticket.max_tokens)

    def _work_left(self, ticket: Ticket) -> float:
        length = self._expected_length(ticket)
        left = max(length - ticket.generated, 0 if ticket.fills_limit else length / 2)
        context = ticket.prompt_tokens + ticket.generated
        return self.forecast.work(ticket.unread, context, left, self._names[ticket.best])
