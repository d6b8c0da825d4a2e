"""The ladder of a model with a draft model: near misses, and answers that the draft model writes alone."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from mercury_engines.drafters.base import Draft
from mercury_engines.hooks import CascadePlan, FullWidth
from mercury_engines.state.request import EngineRequest
from tests.engines.drafters.test_drafting import GREEDY, PROMPTS, SAMPLINGS, answers, load
from tests.support.checkpoints import VOCAB_SIZE, random_prompts
from tests.support.scripted import all_pages_are_back, run_to_end, tokens_of

NO_PADDING = dict.fromkeys(range(VOCAB_SIZE, VOCAB_SIZE + 8), -100)
INSTANT = replace(GREEDY, quality="instant")


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_instant_is_the_draft_models_answer_with_no_pass_of_the_target(converted, sampling):
    engine = load(converted / "base", draft_model=converted)
    expected = answers(load(converted).generate(PROMPTS, sampling))
    engine.loop.backend.forward = None
    results = engine.generate(PROMPTS, replace(sampling, quality="instant"))
    assert answers(results) == expected
    assert [result.tokens_by_quality for result in results] == [{"instant": 48}] * 3
    assert all_pages_are_back(engine.loop.draft)


def test_a_hand_over_keeps_what_was_written_and_the_draft_model_goes_on_from_it(llama, stranger):
    loop = load(llama, draft_model=stranger).loop
    loop.add(EngineRequest("r", PROMPTS[0], GREEDY))
    first = tokens_of(loop.step() + loop.step() + loop.step())
    loop.hand_over(loop.find("r"))
    rest = run_to_end(loop)["r"]
    sampling = replace(GREEDY, max_new_tokens=48 - len(first), logit_bias=NO_PADDING)
    assert [tokens_of(rest)] == answers(load(stranger).generate([PROMPTS[0] + first], sampling))
    assert (rest[-1].steps_by_quality["high"], {output.rung for output in rest}) == (3, {"instant"})
    assert all_pages_are_back(loop)
    assert all_pages_are_back(loop.draft)


def test_what_the_draft_model_cannot_take_is_answered_at_low(llama, stranger, adapters):
    engine = load(llama, draft_model=stranger, adapter_dir=adapters[0])
    samplings = [INSTANT, INSTANT, replace(INSTANT, adapter="all")]
    results = engine.generate([PROMPTS[0], PROMPTS[2], PROMPTS[0]], samplings)
    assert [list(result.tokens_by_quality) for result in results] == [["instant"], ["low"], ["low"]]


def test_near_misses_are_accepted_from_the_draft_model_and_never_from_a_lookup(
    llama, stranger, monkeypatch
):
    monkeypatch.setattr("mercury_engines.methods.pace.TOLERANCES", {"low": 1e-30})
    low, prompts = replace(GREEDY, quality="low"), PROMPTS[:1]
    exact = answers(load(llama).generate(prompts, GREEDY))
    assert answers(load(llama).generate(prompts, low)) == exact
    assert answers(load(llama, draft_model=stranger).generate(prompts, low)) != exact

    def sure_of_itself(text, ending, source, rates, width, price):
        return Draft([9] * width, [1.0] * width, [None] * width)

    monkeypatch.setattr("mercury_engines.drafters.lookup.look_up", sure_of_itself)
    assert answers(load(llama, draft_model=stranger).generate(prompts, low)) == exact


@pytest.mark.parametrize(
    ("background", "share"), [(None, 0.5), ("small", 1 / 13), ("large", 12 / 13)]
)
def test_the_two_models_share_time_and_background_work_yields(
    llama, monkeypatch, background, share
):
    loop, spent = load(llama, draft_model=llama).loop, {"large": 0.0, "small": 0.0}
    clock = SimpleNamespace(perf_counter=lambda: sum(spent.values()))
    monkeypatch.setattr("mercury_engines.runtime.cascade.time", clock)
    loop.method.drafter.block_size = 0
    for name, sampling in (("large", GREEDY), ("small", INSTANT)):
        sampling = replace(sampling, max_new_tokens=300)
        loop.add(EngineRequest(name, PROMPTS[0], sampling, background=name == background))
    large, small = FullWidth(), FullWidth()
    large.plan_cascade = lambda: CascadePlan(small)
    for policy, name, seconds in ((large, "large", 3), (small, "small", 1)):
        policy.observe = lambda _, n=name, s=seconds: spent.update({n: spent[n] + s})
    for _ in range(150):
        loop.step(large)
    assert spent["small"] / sum(spent.values()) == pytest.approx(share, abs=0.04)


def test_speculative_decoding_gives_up_its_pages_to_the_draft_models_own_requests(
    llama, monkeypatch
):
    monkeypatch.setattr("mercury_engines.load_plan._DRAFT_CACHE_TOKENS", 1)
    loop = load(llama, draft_model=llama, max_model_len=256, kv_cache_tokens=1024).loop
    long, other = random_prompts([150, 200])
    loop.add(EngineRequest("large", long, replace(GREEDY, max_new_tokens=100)))
    loop.step(), loop.step()
    assert loop.draft.scheduler.allocator.num_available < 200 / 16
    loop.add(EngineRequest("small", other, INSTANT))
    assert [output.request_id for output in loop.step()] == ["small"]
