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
class SimulatedRequest:
    """One request of the trace, and its progress."""

    state: DeadlineState
    answer_tokens: int
    weight: float
    """How many real requests it stands for."""
    rank: float
    """Of the waiting requests, the one with the lowest rank starts first."""
    prefill_left: int
    rung: str = HIGH
    generated: float = 0.0
    quality_sum: float = 0.0
    """The quality of the rung, summed over the generated tokens."""
    counted_until: int = 0
    """The step up to which `generated` has been counted."""
    finished: float | None = None

    def __lt__(self, other: "SimulatedRequest") -> bool:
        return self.rank < other.rank


class SimulatedReplica:
    """Runs continuous batching with chunked prefill, taking each step's time from the cost model."""

    def __init__(self, scenario: Scenario, now: float, controlled: bool) -> None:
        self.now = now
        self.controller = Controller(scenario.profile, lambda: self.now) if controlled else None
        self._profile, self._quality = scenario.profile, scenario.quality
        self._paces = scenario.profile.ladder.paces
        self._max_requests = scenario.profile.max_sequences + scenario.max_queue
        self.waiting: list[SimulatedRequest] = []
        self._prefilling: SimulatedRequest | None = None
        self._decoding: list[tuple[int, SimulatedRequest]] = []  # A heap, by each one's last step.
        self._step = 0
        self._positions = self._rows = self._keys = 0.0

    def __len__(self) -> int:
        return len(self.waiting) + len(self._decoding) + (self._prefilling is not None)

    def weight(self) -> float:
        """Returns how many real requests those on this replica stand for."""
        prefilling = self._prefilling.weight if self._prefilling else 0.0
        waiting = sum([request.weight for request in self.waiting])
        return waiting + sum([request.weight for _, request in self._decoding]) + prefilling

    def offer(self, request: SimulatedRequest, now: float) -> bool:
        self.now = max(self.now, now)
        if len(self) >= self._max_requests:
            if self.controller:
                self.controller.count(request.state)
            return False
        if self.controller and self.controller.admit(request.state) is not None:
            return False
        heappush(self.waiting, request)
        return True

    def drop(self, requests: list[SimulatedRequest]) -> None:
        """Removes requests that are still waiting."""
        gone = set(requests)
        self.waiting = [request for request in self.waiting if request not in gone]
        heapify(self.waiting)
        if self.controller:
            for request in requests:
                self.controller.finish(request.state.id)

    def run(self, until: float) -> list[SimulatedRequest]:
        """Runs until that time. Returns the requests that were answered, or that expired while waiting."""
        if self.now >= until or not len(self):
            self.now = max(self.now, until)
            return []
        left, steps = [], []
        while self.now < until and len(self):
            self._take_steps(until)
            while self._decoding and self._decoding[0][0] <= self._step:
                request = heappop(self._decoding)[1]
                self._add_to_batch(request, -1)
                steps.append(self._progress(request))
                request.finished = self.now
                left.append(request)
        if self.controller is None:
            return left
        steps += [self._progress(request) for _, request in self._decoding]
        if self._prefilling:
            state = self._prefilling.state
            prefilled = state.prefill_left - self._prefilling.prefill_left
            steps.append(SequenceStep(state.id, None, 0, prefilled, 0))
        self.controller.advance(steps)
        for request in left:
            self.controller.finish(request.state.id, ended=True)
        if expired := set(self.controller.expired()):
            refused = [request for request in self.waiting if request.state.id in expired]
            self.drop(refused)
            left += refused
        self._apply_decisions(self.controller)
        return left

    def _take_steps(self, until: float) -> None:
        """Takes one step if it has prefill, and otherwise skips ahead over all the steps that are alike."""
        budget = self._profile.chunk_size
        while budget and (
            self._prefilling or (self.waiting and len(self._decoding) < self._profile.max_sequences)
        ):
            request = self._prefilling or heappop(self.waiting)
            chunk = min(budget, request.prefill_left)
            budget, request.prefill_left = budget - chunk, request.prefill_left - chunk
            self._prefilling = request if request.prefill_left else None
            if not request.prefill_left:
                request.counted_until = self._step
                self._add_to_batch(request, 1)
                heappush(self._decoding, (self._last_step(request), request))
        prefill = self._profile.chunk_size - budget
        batch = StepSize(len(self._decoding), self._positions + prefill, self._rows, self._keys)
        seconds = self._profile.cost.step_seconds(batch)
        count = 1
        if not prefill:
            count = min(self._decoding[0][0] - self._step, math.ceil((until - self.now) / seconds))
        self._step += count
        self.now += count * seconds

    def _apply_decisions(self, controller: Controller) -> None:
        requests = [request for _, request in self._decoding]
        views = [
            SequenceView(s.id, s.prompt_tokens + int(s.generated), int(s.generated), 0, s.quality)
            for s in (request.state for request in requests)
        ]
        decided = zip(requests, controller.decide(views), strict=True)
        if changed := [(request, d.rung) for request, d in decided if d.rung != request.rung]:
            for request, rung in changed:
                self._add_to_batch(request, -1)
                request.rung = rung
                self._add_to_batch(request, 1)
            self._decoding = sorted((self._last_step(request), request) for request in requests)

    def _last_step(self, request: SimulatedRequest) -> int:
        left = request.answer_tokens - request.generated
        return self._step + max(1, math.ceil(left / self._paces[request.rung].tokens - 1e-9))

    def _add_to_batch(self, request: SimulatedRequest, sign: int) -> None:
        _, positions, rows = self._paces[request.rung]
        self._positions += sign * positions
        self._rows += sign * rows
        self._keys += sign * (request.state.prompt_tokens + request.answer_tokens / 2)

    def _progress(self, request: SimulatedRequest) -> SequenceStep:
        rung, count = request.rung, self._step - request.counted_until
        each, positions, rows = self._paces[rung]
        tokens = min(count * each, request.answer_tokens - request.generated)
        request.generated += tokens
        request.quality_sum += tokens * self._quality[rung]
        request.counted_until = self._step
        return SequenceStep(request.state.id, rung, tokens, count * positions, count * rows, count)
