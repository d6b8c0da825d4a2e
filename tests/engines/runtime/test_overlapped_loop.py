"""Running a batch as two halves, one of which is in flight between steps, changes no answer."""

from dataclasses import fields
from functools import partial

import pytest

from mercury_engines import Engine, Sampling
from mercury_engines.hooks import FullWidth, StepReport
from mercury_engines.runtime.overlapped_loop import OverlappedLoop, OverlapTuner
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import random_prompts
from tests.support.goldens import load_golden
from tests.support.scripted import all_pages_are_back, run_to_end, scripted_loop, tokens_of

PROMPTS = [[token % 240 for token in prompt] for prompt in random_prompts([5, 40, 17, 9, 33, 6])]
SAMPLING = Sampling(max_new_tokens=24, seed=1, ignore_eos=True, quality="high")


class Fixed(OverlapTuner):
    def __init__(self, pattern):
        super().__init__()
        self.pattern, self.steps = pattern, 0

    def wanted(self, sequences):
        self.steps += 1
        return self.pattern[self.steps % len(self.pattern)]


@pytest.mark.parametrize("pattern", [[True], [True] * 3 + [False] * 2], ids=["always", "at times"])
@pytest.mark.parametrize("name", ["sdar", "llada", "converted", "diffusion"])
def test_answers_are_the_same_also_with_chunks_and_preemptions(name, pattern, request):
    options = {"kv_cache_tokens": 128, "chunk_size": 16}
    engine = (
        Engine.load(request.getfixturevalue(name), backend="torch", **options)
        if name in ("converted", "diffusion")
        else load_golden(name, **options)
    )
    expected = [result.token_ids for result in engine.generate(PROMPTS, SAMPLING)]
    parts = {field.name: getattr(engine.loop, field.name) for field in fields(engine.loop)}
    engine.loop = OverlappedLoop(**parts, tuner=Fixed(pattern))
    assert [result.token_ids for result in engine.generate(PROMPTS, SAMPLING)] == expected
    if name != "llada" and all(pattern):
        assert engine.loop.scheduler.num_preemptions > 0
    assert all_pages_are_back(engine.loop)


def started(count):
    loop = scripted_loop(b"abcdefgh", drafts=0, kind=partial(OverlappedLoop, tuner=Fixed([True])))
    for index in range(count):
        loop.add(EngineRequest(str(index), [1, 2], Sampling(max_new_tokens=6, temperature=0)))
    return loop


def test_one_half_is_launched_before_the_other_is_read_and_the_policy_sees_whole_steps():
    loop, seen = started(8), []
    policy = FullWidth()
    policy.observe = lambda report: seen.append(len(report.sequences))
    policy.decide = lambda views: seen.append(-len(views)) or FullWidth().decide(views)
    counts = [len(loop.step(policy)) for _ in range(5)]
    assert list(map(len, loop.backend.passes))[1:] == [4] * 4
    assert counts[1:] == [4] * 4
    assert set(seen) == {8, -8}


def test_a_request_that_is_aborted_in_flight_gets_no_output():
    loop = started(4)
    loop.step(), loop.step()
    gone = loop._in_flight.forward.batch[0].sequence.request.id
    loop.abort(gone)
    outputs = run_to_end(loop)
    assert gone not in outputs
    assert all(tokens_of(each) and each[-1].finish_reason for each in outputs.values())
    assert all_pages_are_back(loop)


@pytest.mark.parametrize("halves_seconds", [0.5, 2.0])
def test_the_faster_way_is_used_and_the_other_is_tried_now_and_then(halves_seconds):
    tuner, report, chosen = OverlapTuner(), StepReport(0, 0, 0, 0, 256, 0, 0, 0), []
    for _ in range(1100):
        chosen.append(tuner.wanted(64))
        tuner.observe(64, chosen[-1], report, halves_seconds if chosen[-1] else 1.0)
    assert 10 < chosen.count(halves_seconds > 1) < 30
    assert not tuner.wanted(8)
