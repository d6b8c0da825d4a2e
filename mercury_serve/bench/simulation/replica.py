"""One simulated replica: the engine's step loop as arithmetic, with or without the real controller."""

import math
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

from mercury_engines.hooks import HIGH, SequenceStep, SequenceView
from mercury_serve.bench.simulation.scenario import Scenario
from mercury_serve.control.controller import Controller
from mercury_serve.control.cost import StepSize
from mercury_serve.control.deadline_state import DeadlineState


@dataclass(slots=True, eq=False)
class Flight:
    """A request on its way."""

    state: DeadlineState
    answer_tokens: int
    weight: float
    """How many real requests it stands for."""
    rank: float
    """The lowest of those that wait starts first."""
    unread: int
    rung: str = HIGH
    generated: float = 0.0
    quality_sum: float = 0.0
    """Over its tokens."""
    counted_until: int = 0
    """The step up to which `generated` is known."""
    finished: float | None = None

    def __lt__(self, other: "Flight") -> bool:
        return self.rank < other.rank


class SimulatedReplica:
    def __init__(self, scenario: Scenario, now: float, controlled: bool) -> None:
        self.now = now
        self.controller = Controller(scenario.profile, lambda: self.now) if controlled else None
        self._profile, self._quality = scenario.profile, scenario.quality
        self._paces = scenario.profile.ladder.paces
        self._most_requests = scenario.profile.max_sequences + scenario.max_queue
        self.waiting: list[Flight] = []
        self._reading: Flight | None = None
        self._decoding: list[tuple[int, Flight]] = []  # By the step in which each will end.
        self._step = 0
        self._positions = self._rows = self._keys = 0.0

    def __len__(self) -> int:
        return len(self.waiting) + len(self._decoding) + (self._reading is not None)

    def weight(self) -> float:
        reading = self._reading.weight if self._reading else 0.0
        return (
            sum([f.weight for f in self.waiting])
            + sum([f.weight for _, f in self._decoding])
            + reading
        )

    def offer(self, flight: Flight, now: float) -> bool:
        self.now = max(self.now, now)
        if len(self) >= self._most_requests:
            if self.controller:
                self.controller.count(flight.state)
            return False
        if self.controller and self.controller.admit(flight.state) is not None:
            return False
        heappush(self.waiting, flight)
        return True

    def drop(self, flights: list[Flight]) -> None:
        """Of those that wait."""
        gone = set(flights)
        self.waiting = [flight for flight in self.waiting if flight not in gone]
        heapify(self.waiting)
        if self.controller:
            for flight in flights:
                self.controller.finish(flight.state.id)

    def run(self, until: float) -> list[Flight]:
        """Returns the requests that left: answered, or refused because their time ran out."""
        if self.now >= until or not len(self):
            self.now = max(self.now, until)
            return []
        left, steps = [], []
        while self.now < until and len(self):
            self._take_steps(until)
            while self._decoding and self._decoding[0][0] <= self._step:
                flight = heappop(self._decoding)[1]
                self._weigh(flight, -1)
                steps.append(self._progress(flight))
                flight.finished = self.now
                left.append(flight)
        if self.controller is None:
            return left
        steps += [self._progress(flight) for _, flight in self._decoding]
        if self._reading:
            state = self._reading.state
            steps.append(SequenceStep(state.id, None, 0, state.unread - self._reading.unread, 0))
        self.controller.advance(steps)
        for flight in left:
            self.controller.finish(flight.state.id, ended=True)
        if expired := set(self.controller.expired()):
            refused = [flight for flight in self.waiting if flight.state.id in expired]
            self.drop(refused)
            left += refused
        self._ask(self.controller)
        return left

    def _take_steps(self, until: float) -> None:
        """One step if it reads prompts, and otherwise as many as are alike."""
        budget = self._profile.chunk_size
        while budget and (
            self._reading or (self.waiting and len(self._decoding) < self._profile.max_sequences)
        ):
            flight = self._reading or heappop(self.waiting)
            read = min(budget, flight.unread)
            budget, flight.unread = budget - read, flight.unread - read
            self._reading = flight if flight.unread else None
            if not flight.unread:
                flight.counted_until = self._step
                self._weigh(flight, 1)
                heappush(self._decoding, (self._last_step(flight), flight))
        prefill = self._profile.chunk_size - budget
        batch = StepSize(len(self._decoding), self._positions + prefill, self._rows, self._keys)
        seconds = self._profile.cost.step_seconds(batch)
        count = (
            1
            if prefill
            else min(self._decoding[0][0] - self._step, math.ceil((until - self.now) / seconds))
        )
        self._step += count
        self.now += count * seconds

    def _ask(self, controller: Controller) -> None:
        flights = [flight for _, flight in self._decoding]
        views = [
            SequenceView(t.id, t.prompt_tokens + int(t.generated), int(t.generated), 0, t.quality)
            for t in (flight.state for flight in flights)
        ]
        decided = zip(flights, controller.decide(views), strict=True)
        if changed := [(flight, d.rung) for flight, d in decided if d.rung != flight.rung]:
            for flight, rung in changed:
                self._weigh(flight, -1)
                flight.rung = rung
                self._weigh(flight, 1)
            self._decoding = sorted((self._last_step(flight), flight) for flight in flights)

    def _last_step(self, flight: Flight) -> int:
        left = flight.answer_tokens - flight.generated
        return self._step + max(1, math.ceil(left / self._paces[flight.rung].tokens - 1e-9))

    def _weigh(self, flight: Flight, sign: int) -> None:
        _, positions, rows = self._paces[flight.rung]
        self._positions += sign * positions
        self._rows += sign * rows
        self._keys += sign * (flight.state.prompt_tokens + flight.answer_tokens / 2)

    def _progress(self, flight: Flight) -> SequenceStep:
        rung, count = flight.rung, self._step - flight.counted_until
        each, positions, rows = self._paces[rung]
        tokens = min(count * each, flight.answer_tokens - flight.generated)
        flight.generated += tokens
        flight.quality_sum += tokens * self._quality[rung]
        flight.counted_until = self._step
        return SequenceStep(flight.state.id, rung, tokens, count * positions, count * rows, count)
