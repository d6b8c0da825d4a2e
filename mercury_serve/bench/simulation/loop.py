"""One model's step loop as arithmetic, with or without the real controller."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

from mercury_engines.hooks import HIGH, SequenceStep, SequenceView
from mercury_serve.control.controller import Controller
from mercury_serve.control.cost import StepSize
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.protocol.objectives import time_per_token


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
    first_token: float | None = None
    finished: float | None = None

    @property
    def is_on_time(self) -> bool:
        state, first, last = self.state, self.first_token, self.finished
        if first is None or last is None:
            return False
        tpot = time_per_token(first, last, self.answer_tokens)
        return last <= state.deadline and first <= state.first_token_by and tpot <= state.tpot

    def __lt__(self, other: "SimulatedRequest") -> bool:
        return self.rank < other.rank


class SimulatedLoop:
    """Runs continuous batching with chunked prefill, taking each step's time from the cost model."""

    def __init__(self, profile: ReplicaProfile, now: float, controller: Controller | None) -> None:
        self.now, self._profile, self.controller = now, profile, controller
        self._size_class, self._paces = 1, profile.ladder.paces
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

    def take_out(self, ids: Collection[str]) -> list[SimulatedRequest]:
        """Removes requests, wherever they are. Call it between runs, when their progress has been counted."""
        taken = [request for request in self.waiting if request.state.id in ids]
        self.waiting = [request for request in self.waiting if request.state.id not in ids]
        heapify(self.waiting)
        if self._prefilling and self._prefilling.state.id in ids:
            taken.append(self._prefilling)
            self._prefilling = None
        for _, request in self._decoding:
            if request.state.id in ids:
                self._add_to_batch(request, -1)
                taken.append(request)
        self._decoding = sorted(entry for entry in self._decoding if entry[1].state.id not in ids)
        return taken

    def run(self, until: float, share: float = 1.0) -> list[SimulatedRequest]:
        """Runs with a share of the replica's time, until that time or until idle. Returns those answered."""
        if self.now >= until or not len(self):
            return []
        left, steps = [], []
        while self.now < until and len(self):
            self._take_steps(until, share)
            while self._decoding and self._decoding[0][0] <= self._step:
                request = heappop(self._decoding)[1]
                self._add_to_batch(request, -1)
                steps.append(self._progress(request))
                request.finished = self.now
                left.append(request)
        size_class = self._profile.ladder.size_class(len(self._decoding))
        if self.controller or size_class != self._size_class:
            steps += [self._progress(request) for _, request in self._decoding]
        if self.controller:
            if self._prefilling:
                state = self._prefilling.state
                prefilled = state.prefill_left - self._prefilling.prefill_left
                steps.append(SequenceStep(state.id, None, 0, prefilled, 0))
            self.controller.advance(steps)
            for request in left:
                self.controller.finish(request.state.id, ended=True)
        self._set_paces(size_class)
        return left

    def _take_steps(self, until: float, share: float) -> None:
        """Takes one step if it has prefill, and otherwise skips ahead over all the steps that are alike."""
        budget, begun = self._profile.chunk_size, []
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
                begun.append(request)
                heappush(self._decoding, (self._last_step(request), request))
        prefill = self._profile.chunk_size - budget
        batch = StepSize(len(self._decoding), self._positions + prefill, self._rows, self._keys)
        seconds = self._profile.cost.step_seconds(batch) / share
        count = 1
        if not prefill:
            count = min(self._decoding[0][0] - self._step, math.ceil((until - self.now) / seconds))
        self._step += count
        self.now += count * seconds
        for request in begun:
            request.first_token = request.first_token or self.now

    def _set_paces(self, size_class: int) -> None:
        """Applies the controller's rungs, and the paces of a batch of this size."""
        requests = [request for _, request in self._decoding]
        rungs = [request.rung for request in requests]
        if self.controller:
            views = [
                SequenceView(
                    s.id, s.prompt_tokens + int(s.generated), int(s.generated), 0, s.quality
                )
                for s in (request.state for request in requests)
            ]
            rungs = [decision.rung for decision in self.controller.decide(views)]
        if size_class != self._size_class or rungs != [request.rung for request in requests]:
            self._size_class, self._paces = size_class, self._profile.ladder.paces_in(size_class)
            self._positions = self._rows = self._keys = 0.0
            for request, rung in zip(requests, rungs, strict=True):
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
        request.quality_sum += tokens * self._profile.ladder.quality[rung]
        request.counted_until = self._step
        return SequenceStep(request.state.id, rung, tokens, count * positions, count * rows, count)
