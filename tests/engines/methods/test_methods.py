"""The guarantees of every decoding method, and how each one applies a request's settings."""

from dataclasses import replace

import pytest
import torch

from mercury_engines import Engine, RequestError, Sampling
from mercury_engines.hooks import Constraint, Decision, FullWidth
from mercury_engines.methods.pace import TOLERANCES
from mercury_engines.sampling import RUNGS
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import random_prompts
from tests.support.goldens import FAMILIES, MASK, load_golden
from tests.support.scripted import all_pages_are_back, run_to_end, tokens_of

MODELS = [*FAMILIES, "gemma", "converted", "nemotron, verify"]
PROMPTS = [[token % 240 for token in prompt] for prompt in random_prompts([16, 37, 5])]
GREEDY = Sampling(max_new_tokens=32, temperature=0, seed=0, ignore_eos=True)


@pytest.fixture
def load(request):
    def load(name, **options):
        if name == "nemotron, verify":
            return load_golden("nemotron_labs_diffusion", method="verify", **options)
        if name in FAMILIES:
            return load_golden(name, **options)
        folder = request.getfixturevalue(name)
        return Engine.load(folder[0] if name == "gemma" else folder, backend="torch", **options)

    return load


def one(engine, prompt=PROMPTS[0], **settings):
    return engine.generate([prompt], replace(GREEDY, **settings))[0]


def widths_seen(engine):
    seen, forward = [], engine.loop.backend.forward
    engine.loop.backend.forward = lambda spans: (
        seen.extend(len(s.tokens) for s in spans) or forward(spans)
    )
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_requests_with_different_settings_share_a_batch_and_a_small_cache_unchanged(load, name):
    fast = {"quality": "instant"} if name == "gemma" else {}
    settings = [
        replace(GREEDY, temperature=0.8, top_p=0.9, seed=3, **fast),
        replace(GREEDY, quality="low", max_new_tokens=21),
        Sampling.from_preset("code", max_new_tokens=45, seed=4, ignore_eos=True),
    ] * 2
    engine = load(name)
    alone = [
        engine.generate([p], s)[0].token_ids for p, s in zip(PROMPTS * 2, settings, strict=True)
    ]
    assert alone[:3] == alone[3:]  # The second three had a warm prefix cache.
    for options in ({}, {"kv_cache_tokens": 112, "chunk_size": 8}):
        engine = load(name, **options)
        assert [result.token_ids for result in engine.generate(PROMPTS * 2, settings)] == alone
        assert all_pages_are_back(engine.loop)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("cap", [9, 12, 20])
@pytest.mark.parametrize("length", [32, 64])
def test_denoising_steps_is_a_true_cap(load, name, cap, length):
    result = one(load(name), denoising_steps=cap, max_new_tokens=length)
    assert len(result.token_ids) == length
    assert result.steps <= cap * length // 32


def test_verify_meets_the_tightest_cap_that_it_accepts(load):
    engine = load("converted")
    assert one(engine, denoising_steps=8).steps == 8
    with pytest.raises(RequestError, match="at least 8"):
        one(engine, denoising_steps=7)
    assert one(engine, denoising_steps=32).token_ids == one(engine).token_ids


@pytest.mark.parametrize("name", MODELS)
def test_lower_rungs_take_fewer_steps_and_are_reported(load, name, monkeypatch):
    monkeypatch.setitem(TOLERANCES, "low", 1e-5)  # Random weights make no likely draft.
    loop = load(name).loop
    for rung in RUNGS:
        for index, prompt in enumerate(PROMPTS):
            loop.add(
                EngineRequest(
                    f"{rung} {index}", prompt, replace(GREEDY, quality=rung, max_new_tokens=24)
                )
            )
    outputs = run_to_end(loop)
    served = {rung: rung for rung in RUNGS} | (
        {"instant": "low"} if load(name).method == "verify" else {}
    )
    steps = [
        sum(outputs[f"{rung} {i}"][-1].steps_by_quality[served[rung]] for i in range(3))
        for rung in RUNGS
    ]
    assert max(steps[1:]) <= steps[0] > steps[-1]


def test_nemotron_verifies_its_own_drafts_to_its_autoregressive_answer(load):
    plain = load_golden("nemotron_labs_diffusion", method="autoregressive")
    for settings in ({}, {"temperature": 0.7}):
        assert (
            one(load("nemotron, verify"), **settings).token_ids == one(plain, **settings).token_ids
        )


@pytest.mark.parametrize("name", ["llada", "sdar", "fast_dllm_v2", "nemotron, verify"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_whose_top_token_is_the_mask_still_ends_without_one(load, name, temperature):
    engine = load(name)
    head = engine.loop.backend.head
    engine.loop.backend.head = lambda hidden: head(hidden).index_fill(1, torch.tensor(MASK), 1000)
    tokens = one(engine, temperature=temperature, quality="high").token_ids
    assert (len(tokens), MASK in tokens) == (32, False)


def test_one_step_fills_a_whole_block(load):
    result = one(load("llada"), denoising_steps=1)
    assert (result.steps, len(result.token_ids), MASK in result.token_ids) == (1, 32, False)


def test_a_stop_token_ends_the_answer_only_when_all_before_it_is_filled(load):
    engine = load("llada")

    def surest_last(hidden):  # The stop token is filled in first, then the rest leftwards.
        logits = torch.zeros(len(hidden), 256)
        logits[:, 7] = 5 + torch.arange(len(hidden)) / 2
        logits[-1, 251] = 50 * (len(hidden) == 6)
        return logits

    engine.loop.backend.head = surest_last
    result = one(engine, block_size=6, ignore_eos=False)
    assert (result.token_ids, result.steps) == ([7] * 5 + [251], 6)


def test_a_raw_mask_id_in_a_prompt_is_refused(load):
    with pytest.raises(RequestError, match="is the model's mask"):
        one(load("llada"), [1, MASK, 2])


def test_orders_schedules_and_refinement_each_change_the_answer(load):
    engine = load("llada")
    orders = ["confidence", "entropy", "margin", "random", "left_to_right", "plan_first"]
    variants = [
        *({"order": order} for order in orders),
        {"schedule": "cosine"},
        {"refine_steps": 3},
    ]
    answers = {tuple(one(engine, denoising_steps=8, **variant).token_ids) for variant in variants}
    assert len(answers) == len(variants)


@pytest.mark.parametrize(("preset", "steps"), [("chat", 8), ("code", 12), ("long", 15)])
def test_a_preset_is_a_name_for_its_settings(load, preset, steps):
    spelt = replace(
        GREEDY, denoising_steps=steps, schedule="cosine", refine_steps=3, temperature=0.7
    )
    named = Sampling.from_preset(preset, max_new_tokens=32, seed=0, ignore_eos=True)
    first, second = load("llada").generate([PROMPTS[0]] * 2, [spelt, named])
    assert first == second
    assert steps - 3 <= first.steps <= steps


@pytest.mark.parametrize("name", ["llada", "dream"])
def test_a_growing_canvas_does_not_pay_for_the_whole_limit(load, name):
    engine = load(name)
    assert one(engine, canvas=32).token_ids == one(engine).token_ids
    widths = widths_seen(engine)
    assert len(one(engine, canvas=48, max_new_tokens=100, denoising_steps=1).token_ids) == 100
    assert widths == [64, 96, 116, 116]


@pytest.mark.parametrize("name", ["llada", "dream"])
@pytest.mark.parametrize(
    ("cache", "expected"), [("prefix", [32, 16, 32, 8]), ("dual", [32, 8, 32, 8])]
)
def test_approximate_caches_compute_less_and_share_nothing(load, name, cache, expected):
    engine = load(name)
    widths = widths_seen(engine)
    results = [
        one(engine, cache=cache, max_new_tokens=16, block_size=8, steps_per_block=2)
        for _ in range(2)
    ]
    assert (widths, results[1].cached_tokens) == (expected * 2, 0)


def test_a_block_cache_is_shared_only_where_the_keys_are_the_same(load):
    shared, engine = PROMPTS[1][:32], load("a2d_qwen3_bd3lm")

    def check(prompt, cached, block_size=8):
        warm, cold = (
            one(e, prompt, block_size=block_size) for e in (engine, load("a2d_qwen3_bd3lm"))
        )
        assert (warm.token_ids, warm.cached_tokens) == (cold.token_ids, cached)

    check([*shared, 1, 2, 3], cached=0)
    check([*shared, 1, 2, 3, *range(8)], cached=32)
    # The second page's last block reaches the token that differs.
    check([*shared, 1, 2, 4], cached=16)
    check([*shared, 1, 2], cached=0)  # Its block boundaries are different.
    check([*shared, 1, 2, 3], cached=0, block_size=4)


class EvenThenOdd(Constraint):
    def __init__(self):
        self.count = 0

    def mask(self):
        return torch.arange(self.size) % 2 == self.count % 2

    def accept(self, token):
        self.count += 1


@pytest.mark.parametrize("name", MODELS)
def test_a_constraint_holds_although_tokens_are_filled_in_parallel(load, name):
    loop = load(name).loop
    alternating = type("Alternating", (EvenThenOdd,), {"size": loop.limits.vocab_size})
    loop.add(
        EngineRequest(
            "r", PROMPTS[2], replace(GREEDY, quality="instant"), make_constraint=alternating
        )
    )
    assert [token % 2 for token in tokens_of(run_to_end(loop)["r"])] == [0, 1] * 16


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("sdar", {"cache": "dual"}, "cache is not supported"),
        ("sdar", {"denoising_steps": 7}, "at least 8"),
        ("fast_dllm_v2", {"denoising_steps": 7}, "at least 8"),
        ("fast_dllm_v2", {"block_size": 1}, "2 or more"),
        ("llada", {"editing_threshold": 0.5}, "editing_threshold is not supported"),
        ("llada", {"block_size": 10**9}, "at most the context"),
        ("gemma", {"order": "random"}, "order is not supported"),
        ("converted", {"schedule": "cosine"}, "schedule is not supported"),
    ],
)
def test_a_setting_that_a_method_cannot_honour_is_refused(load, name, setting, cause):
    with pytest.raises(RequestError, match=cause):
        one(load(name), **setting)


class Switching(FullWidth):
    """A policy that runs three steps at `high`, then lowers both requests and pauses `b` for two steps."""

    steps = 0

    def decide(self, sequences):
        self.steps += 1
        return [
            Decision(
                99,
                rung="instant" if self.steps > 3 else "high",
                paused=s.request_id == "b" and 3 < self.steps < 6,
            )
            for s in sequences
        ]

    def observe(self, report):
        self.settled = getattr(self, "settled", []) + [
            s.tokens for s in report.sequences if s.request_id == "a"
        ]


@pytest.mark.parametrize("name", ["llada", "a2d_qwen3_bd3lm", "fast_dllm_v2", "gemma", "converted"])
def test_a_policy_can_lower_an_open_block_and_pause_a_sequence(load, name):
    engine, sampling = load(name), replace(GREEDY, quality="high")
    unhurried = engine.generate(PROMPTS[:1], sampling)[0]
    policy = Switching()
    for request_id in "ab":
        engine.loop.add(EngineRequest(request_id, PROMPTS[0], sampling))
    outputs = run_to_end(engine.loop, policy)
    steps = outputs["a"][-1].steps_by_quality
    assert steps["high"] == 3
    assert sum(steps.values()) < unhurried.steps
    assert len(tokens_of(outputs["a"])) == 32 == pytest.approx(sum(policy.settled))
    assert tokens_of(outputs["b"]) == tokens_of(outputs["a"])
    assert policy.steps == len(outputs["a"]) + 2
