"""One simulated replica: its queue, its controller, and a step loop for each of its models."""

import math
from heapq import heappush

from mercury_engines.hooks import HIGH
from mercury_serve.bench.simulation.loop import SimulatedLoop, SimulatedRequest
from mercury_serve.bench.simulation.scenario import Scenario
from mercury_serve.control.cascade import CascadeController, controller_for


class SimulatedReplica:
    """Without a controller, as in the baseline, it has no use for a draft model that writes alone."""

    def __init__(self, scenario: Scenario, now: float, controlled: bool) -> None:
        profile = scenario.profile
        self._max_requests = profile.max_sequences + scenario.max_queue
        self._clocked: SimulatedLoop | None = None

        def clock() -> float:
            return self._clocked.now if self._clocked is not None else now

        self.controller = controller_for(profile, clock) if controlled else None
        self._target = self._clocked = SimulatedLoop(profile, now, self.controller)
        self._loops = [self._target]
        if isinstance(self.controller, CascadeController) and profile.draft:
            self._loops.append(SimulatedLoop(profile.draft, now, self.controller.draft))

    def __len__(self) -> int:
        return sum(map(len, self._loops))

    @property
    def waiting(self) -> list[SimulatedRequest]:
        return self._target.waiting

    def weight(self) -> float:
        """Returns how many real requests those on this replica stand for."""
        return sum(loop.weight() for loop in self._loops)

    def offer(self, request: SimulatedRequest, now: float) -> bool:
        for loop in self._loops:
            loop.now = max(loop.now, now)
        if len(self) >= self._max_requests:
            if self.controller:
                self.controller.refuse(request.state)
            return False
        if self.controller and self.controller.admit(request.state) is not None:
            return False
        heappush(self._target.waiting, request)
        return True

    def drop(self, requests: list[SimulatedRequest]) -> None:
        """Removes requests that are still waiting, and that another replica will answer."""
        self._hand_over()
        for request in self._target.take_out({request.state.id for request in requests}):
            if self.controller:
                self.controller.remove(request.state.id)

    def run(self, until: float) -> list[SimulatedRequest]:
        """Runs until that time. Returns the requests that were answered, or that expired while waiting."""
        self._hand_over()
        left, share = [], 1.0
        if isinstance(self.controller, CascadeController):
            self._clocked = draft = self._loops[1]
            since, own = draft.now, self.controller.draft_share
            left += draft.run(until, own if len(self._target) else 1.0)
            share -= own * (
                min(1.0, (draft.now - since) / (until - since)) if until > since else 1.0
            )
        self._clocked = self._target
        left += self._target.run(until, share)
        for loop in self._loops:
            loop.now = max(loop.now, until)
        if self.controller and (expired := set(self.controller.expired())):
            for request in (each for loop in self._loops for each in loop.take_out(expired)):
                self.controller.finish(request.state.id)
                left.append(request)
        return left

    def _hand_over(self) -> None:
        if self.controller and (moved := self.controller.plan_cascade().hand_overs):
            for request in self._target.take_out(set(moved)):
                request.rung = HIGH
                request.prefill_left = max(1, math.ceil(request.state.prefill_left))
                heappush(self._loops[1].waiting, request)
