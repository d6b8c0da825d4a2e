"""The three ways in which a block conversion serves, and how wide a block's steps are."""

import math
from dataclasses import replace

import pytest
import torch

from mercury_engines import Engine, MercuryError, RequestError, Sampling
from mercury_engines.hooks import Constraint, Decision, FullWidth
from mercury_engines.methods.open_block import BlockPlan
from mercury_engines.methods.orders import Proposal
from mercury_engines.methods.sliding.block import SlidingBlock
from mercury_engines.state.request import EngineRequest, Probe
from tests.support.checkpoints import MASK, VOCAB_SIZE
from tests.support.counting import COUNTING
from tests.support.goldens import load_golden
from tests.support.scripted import all_pages_are_back, run_to_end, tokens_of

PROMPTS = [lesson.prompt for lesson in COUNTING[:4]]
GREEDY = Sampling(max_new_tokens=44, temperature=0, ignore_eos=True)
PACES = [
    {"quality": "high"},
    {"quality": "instant"},
    {"threshold": 0.3, "temperature": 1.5, "seed": 1, "logprobs": 1},
    {"order": "random", "threshold": 0.8},
    {"order": "confidence", "credit": True, "block_size": 3},
    {"denoising_steps": 9, "schedule": "cosine"},
    {"preset": "long"},
    {"refine_steps": 2, "threshold": 0.2},
    {"quality": "medium", "temperature": 2.0, "seed": 3, "presence_penalty": 1.0},
    {"editing_threshold": 0.9, "threshold": 0.0},
    {"editing_threshold": 0.5, "threshold": 0.1, "denoising_steps": 24},
]


def load(model, **options):
    return Engine.load(model, **{"backend": "torch", "precision": "fp32"} | options)


def answers(engine, sampling, prompts=PROMPTS, **options):
    return [result.token_ids for result in engine.generate(prompts, sampling, **options)]


def spans_of(engine):
    """Returns a list that gains every span of the engine's passes."""
    spans, forward = [], engine.loop.backend.forward
    engine.loop.backend.forward = lambda own: spans.extend(own) or forward(own)
    return spans


class Lowering(FullWidth):
    def __init__(self, price):
        self.price = price

    def decide(self, views):
        return [Decision(0, rung="medium", prices=[self.price]) for _ in views]


class Pricing(Lowering):
    def decide(self, views):
        return [Decision(0, rung=view.rung, prices=[self.price]) for view in views]


@pytest.fixture(scope="module")
def engine(diffusion):
    return load(diffusion)


def test_one_token_a_step_is_the_causal_answer_and_verify_is_exact_to_it(diffusion, engine):
    for sampling in GREEDY, replace(GREEDY, temperature=1.3, seed=2):
        causal = answers(load(diffusion, method="autoregressive"), sampling)
        verified = load(diffusion, method="verify").generate(PROMPTS, sampling)
        assert [result.token_ids for result in verified] == causal
        assert sum(result.steps for result in verified) < 0.9 * 44 * len(PROMPTS)
    assert answers(engine, replace(GREEDY, threshold=1.0)) == answers(
        load(diffusion, method="autoregressive"), GREEDY
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.5, "seed": 4, "top_k": 20},
        {"presence_penalty": 2.0, "repetition_penalty": 1.3, "order": "confidence"},
        {"max_new_tokens": 140, "order": "random"},
        {"ignore_eos": False, "max_new_tokens": 80, "min_tokens": 50},
    ],
    ids=str,
)
def test_high_edits_its_way_to_the_causal_answer_at_any_width(diffusion, engine, settings):
    sampling = replace(GREEDY, logprobs=0, **settings)
    causal = load(diffusion, method="autoregressive")
    expected, steps = causal.generate(PROMPTS, replace(sampling, order=None)), []
    for price in 0.0, 0.99:
        results = engine.generate(PROMPTS, sampling, policy=Pricing(price))
        for result, own in zip(results, expected, strict=True):
            assert result.token_ids == own.token_ids
            values = [[each.value for each in one.logprobs] for one in (result, own)]
            assert values[0] == pytest.approx(values[1], abs=1e-3)
        steps.append(sum(result.steps for result in results))
    assert settings or steps[0] < 0.6 * 44 * len(PROMPTS)


def test_without_editing_high_keeps_what_it_is_sure_of_and_its_whole_block(diffusion, engine):
    unedited, high = load(diffusion, token_editing=False), replace(GREEDY, quality="high")
    spans = spans_of(unedited)
    found = unedited.generate(PROMPTS, high, policy=Pricing(0.99))
    own_pace = engine.generate(PROMPTS, replace(GREEDY, threshold=0.9))
    assert [(r.token_ids, r.steps) for r in found] == [(r.token_ids, r.steps) for r in own_pace]
    assert sum(span.tokens.count(MASK) for span in spans) > 2 * len(spans)


def test_lenient_editing_replaces_only_unlikely_tokens_and_those_that_must_be_exact(
    diffusion, engine
):
    bold = replace(GREEDY, threshold=0.0, logprobs=1)
    causal = answers(load(diffusion, method="autoregressive"), GREEDY)
    assert answers(engine, bold) != causal
    lenient = replace(bold, editing_threshold=0.999)
    gaps = [
        each.value - each.top[0][1]
        for result in engine.generate(PROMPTS, lenient)
        for each in result.logprobs
    ]
    assert math.log(0.001) < min(gaps) < 0
    assert answers(engine, lenient, is_strict=lambda answer, token: True) == causal


def sliding(tokens, masked, quotas=(), **plan):
    plan = BlockPlan(rung="low", quotas=quotas, order="left_first", threshold=0.5, **plan)
    block = SlidingBlock(0, tokens, 0, 0, plan)
    block.masked = set(masked)
    return block


def step(block, tokens, confidence):
    offsets = block.to_predict()
    block.advance({at: Proposal(tokens[at], confidence, confidence) for at in offsets})
    return block.masked


def test_a_word_is_not_written_twice():
    assert step(sliding([0, 0, 0, 0, 0, 9], range(5)), [6, 7, 7, 8, 9], 0.9) == {2, 4}
    assert step(sliding([0, 7, 8, 0], [0, 3]), [7, 0, 0, 9], 0.1) == {1, 2, 3}


@pytest.mark.parametrize(("steps", "filled"), [(12, 1), (6, 1), (4, 12)])
def test_a_tighter_limit_lowers_the_threshold_before_it_forces_a_mask(steps, filled):
    block = sliding([0] * 12, range(12), (4,) * steps)
    assert 12 - len(step(block, range(1, 13), 0.3)) == filled


def test_it_drafts_for_another_model_and_writes_its_instant(llama, diffusion):
    target = load(llama, draft_model=diffusion)
    assert answers(target, GREEDY) == answers(load(llama), GREEDY)
    causal = answers(load(diffusion, method="autoregressive"), GREEDY)
    assert answers(target, replace(GREEDY, quality="instant")) == causal
    with pytest.raises(MercuryError, match="the served model is a diffusion model"):
        load(diffusion, draft_model=llama)


def test_a_final_token_is_computed_once_and_a_step_has_no_more_masks_than_it_needs(diffusion):
    engine = load(diffusion)
    spans = spans_of(engine)
    (result,) = engine.generate(PROMPTS[:1], replace(GREEDY, order="left_to_right", threshold=0.5))
    assert result.steps < 22
    positions = [p for s in spans for p, t in zip(s.positions, s.tokens, strict=True) if t != MASK]
    assert positions == list(range(len(positions)))
    assert max(span.tokens.count(MASK) for span in spans) == 3


@pytest.mark.parametrize("pace", PACES, ids=str)
def test_neither_the_batch_nor_the_cache_nor_a_preemption_changes_an_answer(
    diffusion, engine, pace
):
    sampling = replace(GREEDY, **pace)
    alone = [answers(load(diffusion), sampling, [prompt])[0] for prompt in PROMPTS[:2]]
    assert answers(engine, sampling)[:2] == alone
    loop, tokens = engine.loop, []
    loop.add(EngineRequest("r", PROMPTS[0], sampling))
    preempt_at = {1, 5, 20, 32, 37}
    while loop.busy:
        tokens += tokens_of(loop.step())
        if loop.busy and (due := {at for at in preempt_at if at <= len(tokens)}):
            preempt_at -= due
            loop.scheduler._preempt(loop.find("r"))
    assert tokens == alone[0]
    assert all_pages_are_back(loop)


@pytest.mark.parametrize("pace", PACES, ids=str)
def test_what_is_left_in_the_prefix_cache_is_the_causal_models(diffusion, pace):
    engine = load(diffusion)
    (answer,) = answers(engine, replace(GREEDY, **pace), PROMPTS[:1])
    longer, sampling = [PROMPTS[0] + answer], replace(GREEDY, max_new_tokens=1, logprobs=0)
    (warm,), (cold,) = (each.generate(longer, sampling) for each in (engine, load(diffusion)))
    assert warm.cached_tokens >= 32
    assert warm.logprobs[0].value == pytest.approx(cold.logprobs[0].value, abs=1e-5)


def test_a_step_cap_is_kept_and_masks_that_were_sure_count_towards_it(engine):
    for cap in 8, 11, 20:
        results = engine.generate(PROMPTS, replace(GREEDY, max_new_tokens=64, denoising_steps=cap))
        assert max(result.steps for result in results) <= 2 * cap
    for name, value in {"denoising_steps": 7, "block_size": 5}.items():
        with pytest.raises(RequestError, match=f"{name} must be at"):
            engine.generate(PROMPTS, replace(GREEDY, **{name: value}))


def test_a_constraint_holds_and_its_tokens_are_not_held_back(engine):
    class NoM(Constraint):
        def mask(self):
            return torch.arange(VOCAB_SIZE) != ord("m")

    engine.loop.add(EngineRequest("r", PROMPTS[0], GREEDY, make_constraint=NoM))
    outputs = run_to_end(engine.loop)["r"]
    assert ord("m") in answers(engine, GREEDY)[0]
    assert (len(tokens_of(outputs)), ord("m") in tokens_of(outputs)) == (44, False)
    assert max(len(output.tokens) for output in outputs) <= 8


class Dictating(Constraint):
    """Of every 12 tokens it dictates the last 9. As a grammar does, it allows more than its mask."""

    def __init__(self):
        self.count = 0

    def forced(self, drafts=()):
        return b"dictation"[self.count % 12 - 3 :] if self.count % 12 >= 3 else ()

    def mask(self):
        return torch.arange(VOCAB_SIZE) == self.forced()[0] if self.forced() else None

    def allows(self, token):
        return True

    def accept(self, token):
        self.count += 1


@pytest.mark.parametrize("changes", [{}, {"max_new_tokens": 6}, {"temperature": 1.2, "seed": 1}])
def test_dictated_tokens_save_steps_and_the_answer_is_still_the_causal_one(
    diffusion, engine, changes
):
    def dictated(engine, **own):
        sampling = replace(GREEDY, **changes, **own)
        for at, prompt in enumerate(PROMPTS):
            engine.loop.add(EngineRequest(str(at), prompt, sampling, make_constraint=Dictating))
        outputs = run_to_end(engine.loop)
        steps = sum(sum(each[-1].steps_by_quality.values()) for each in outputs.values())
        return {name: tokens_of(each) for name, each in outputs.items()}, steps

    causal, causal_steps = dictated(load(diffusion, method="autoregressive"))
    jumped, steps = dictated(engine)
    assert jumped == dictated(engine, logprobs=0)[0] == causal
    assert steps <= causal_steps / 2
    assert all_pages_are_back(engine.loop)


def test_a_probe_has_the_causal_models_probabilities(diffusion, engine):
    def readings(engine):
        prompt = [*PROMPTS[0], *b"cd"]
        probe = Probe([(at, [token]) for at, token in enumerate(prompt) if at])
        engine.loop.add(EngineRequest("p", prompt, Sampling(max_new_tokens=1), probe=probe))
        return [score.logprob for (score,) in run_to_end(engine.loop)["p"][-1].readings]

    causal = readings(load(diffusion, method="autoregressive"))
    assert readings(engine) == pytest.approx(causal, abs=1e-5)


@pytest.mark.parametrize("name", ["diffusion", "sdar", "fast_dllm_v2"])
def test_load_narrows_only_the_blocks_of_requests_that_it_has_lowered(diffusion, name):
    def rows_and_answers(price, quality):
        engine = load(diffusion, token_editing=False) if name == "diffusion" else load_golden(name)
        spans, mask = spans_of(engine), engine.loop.limits.mask_token_id
        # At this temperature no model is sure of its masks, so that few of them pay.
        sampling = replace(GREEDY, quality=quality, max_new_tokens=100, temperature=50, seed=1)
        found = answers(engine, sampling, policy=Lowering(price))
        assert list(map(len, found)) == [100] * len(PROMPTS)
        return sum(span.tokens.count(mask) for span in spans) / len(spans), found

    free, dear = (rows_and_answers(price, "high")[0] for price in (0.0, 0.99))
    assert dear < 0.8 * free
    assert rows_and_answers(0.0, "medium") == rows_and_answers(0.99, "medium")
