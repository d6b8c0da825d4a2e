"""The real controller over a replica that is only arithmetic, on a clock that its steps advance."""

import math
from collections import Counter, defaultdict

from mercury_engines.hooks import SequenceStep, SequenceView, StepReport
from mercury_engines.sampling import RUNGS
from mercury_serve.control.controller import Controller
from mercury_serve.control.cost import CostModel, StepSize
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.control.ladder import Ladder, Pace

# A step takes 10 ms for each sequence in it, and yields 1, 2, 4 or 8 tokens.
COST = CostModel((1, 101), (1e-4, 1.01e-2), 1e-12, 1e-12, 0.01 - 1e-4)
LADDER = Ladder({rung: Pace(2**index, 1, 1) for index, rung in enumerate(RUNGS)}, calibrated=True)


class PacedReplica:
    def __init__(self, ladder=LADDER, max_sequences=8, slowness=1.0):
        self.now, self.slowness = 1.0, slowness
        self.controller = Controller(
            ReplicaProfile(COST, ladder, max_sequences, 256), lambda: self.now
        )
        self._slots = max_sequences
        self._waiting, self._running, self._left, self._ease, self._promoted = [], [], {}, {}, set()
        self.states, self.ended, self.refused = {}, {}, {}
        self.rungs = defaultdict(list)
        """Each request's rung in every step, and None where it was paused."""

    def add(self, name, tokens, seconds=math.inf, *, known=True, ease=1.0, **fields):
        fields = {
            "min_quality": "instant",
            "prompt_tokens": 1,
            "max_tokens": tokens if known else 10**5,
        } | fields
        state = DeadlineState(
            id=name, arrived=self.now, deadline=self.now + seconds, has_known_length=known, **fields
        )
        self.states[name], self._left[name], self._ease[name] = state, tokens, ease
        if (retry := self.controller.admit(state)) is None:
            self._waiting.append(name)
        else:
            self.refused[name] = retry

    def step(self):
        for name in self.controller.expired():
            self.controller.finish(name)
            (self._waiting if name in self._waiting else self._running).remove(name)
            self.refused[name] = 0
        self._promoted.add(self.controller.starving())
        self._waiting.sort(key=lambda name: (name not in self._promoted, self.states[name].rank))
        while self._waiting and len(self._running) < self._slots:
            self._running.append(self._waiting.pop(0))
        views = [SequenceView(name, 0, 0, 0, self.states[name].quality) for name in self._running]
        steps = []
        for name, decision in zip(self._running, self.controller.decide(views), strict=True):
            self.rungs[name].append(None if decision.paused else decision.rung)
            if not decision.paused:
                tokens = min(
                    self._left[name], min(8, self._ease[name] * LADDER.paces[decision.rung].tokens)
                )
                self._left[name] -= tokens
                steps.append(SequenceStep(name, decision.rung, tokens, 1, 1))
        seconds = self.slowness * COST.step_seconds(StepSize(len(steps), len(steps), len(steps)))
        self.now += seconds
        self.controller.observe(StepReport(0, 0, 0, 0, len(steps), 0, 0.0, seconds, steps))
        for name in [name for name in self._running if self._left[name] <= 0]:
            self._running.remove(name)
            self.controller.finish(name, ended=True)
            self.ended[name] = self.now

    def run(self):
        while self.controller.states:
            self.step()
        return self

    def on_time(self, name):
        return self.ended.get(name, math.inf) <= self.states[name].deadline

    def used(self, name):
        return Counter(filter(None, self.rungs[name]))
