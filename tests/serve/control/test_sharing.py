"""Long prompts and batch jobs beside live requests, on the real scheduler and a clock that steps advance."""

import math

import pytest

from mercury_engines import Sampling
from mercury_engines.state.request import EngineRequest
from mercury_serve.control.controller import Controller
from mercury_serve.control.cost import CostModel
from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.forecast import ReplicaProfile
from mercury_serve.control.ladder import Ladder
from tests.support.scripted import START, scripted_loop

COST = CostModel((1, 257), (0.01, 0.522), 1e-12)  # As on a CPU: 2 ms for each further position.


class Replica:
    def __init__(self):
        self.now, self.ended = 0.0, {}
        self.loop = loop = scripted_loop(
            b"x", drafts=0, num_pages=4096, page_size=16, max_model_len=8192
        )
        profile = ReplicaProfile(COST, Ladder.assumed("autoregressive", 1, False), 64, 256)
        self.controller = Controller(profile, lambda: self.now)
        forward = loop.backend.forward

        def timed(spans):
            self.now += COST.pass_seconds(sum(len(span.tokens) for span in spans), 0)
            return forward(spans)

        loop.backend.forward = timed

    def add(self, name, prompt, answer, seconds=math.inf, window=None, tenant=""):
        sizes = {"prompt_tokens": prompt, "max_tokens": answer, "has_known_length": True}
        state = DeadlineState(id=name, arrived=self.now, deadline=self.now + seconds, **sizes)
        state.tenant = tenant
        if window:
            self.controller.admit_background(state, 1, self.now + 0.8 * window)
        else:
            assert self.controller.admit(state) is None, "it was refused"
        tokens = [ord(name[-1])] * (prompt - len(START)) + START
        sampling = Sampling(max_new_tokens=answer, temperature=0)
        self.loop.add(
            EngineRequest(name, tokens, sampling, due=state.rank[1], background=bool(window))
        )

    def until(self, *names):
        while not self.ended.keys() >= set(names):
            for output in self.loop.step(self.controller):
                if output.finish_reason:
                    self.controller.finish(output.request_id)
                    self.ended[output.request_id] = self.now
        return max(self.ended[name] for name in names)


def test_a_deadline_is_met_beside_four_long_prompts_that_have_none():
    replica = Replica()
    for name in "abcd":
        replica.add(name, 2000, 1)
    replica.loop.step(replica.controller)
    for name in "xyz":
        started = replica.now
        replica.add(name, 40, 40, seconds=1.5)
        assert replica.until(name) - started <= 1.5
    assert replica.until(*"abcd") < 1.2 * 8000 * 0.002 + 4.5


def test_long_prompts_slow_another_tenants_answer_only_a_little():
    def seconds(tenant, long_prompts):
        replica = Replica()
        for name in "abcd"[:long_prompts]:
            replica.add(name, 2000, 1, seconds=3600, tenant="busy")
        replica.add("x", 20, 20, tenant=tenant)
        return replica.until("x")

    assert seconds("other", 4) < 4 * seconds("other", 0) < seconds("busy", 4)


@pytest.mark.parametrize(("window", "live_seconds"), [(15, math.inf), (10**6, math.inf), (3, 8.2)])
def test_a_job_gets_the_share_that_its_window_needs_and_no_deadline_is_missed(window, live_seconds):
    replica, rows = Replica(), [f"row {chr(65 + number)}" for number in range(20)]
    for name in "ab":
        replica.add(name, 20, 500 if live_seconds < math.inf else 1500, live_seconds)
    for name in rows:
        replica.add(name, 40, 20, window=window)
    if window == 15:
        assert replica.until(*rows) < 15
    elif window == 3:
        assert replica.until("a", "b") <= live_seconds
    else:
        assert replica.until("a", "b") < 1.1 * 1500 * 0.012
        assert len(replica.ended.keys() & rows) >= 8, "a distant window must not starve the job"
