"""In fp32, the engine gives the same answer as transformers, whatever else it is doing."""

import subprocess
import sys
from dataclasses import replace

import pytest

from mercury_engines import Engine, MercuryError, RequestError, Sampling
from tests.support.checkpoints import greedy_answer, oracle, random_prompts
from tests.support.scripted import all_pages_are_back

PROMPTS = random_prompts([1, 5, 16, 17, 33, 70])
GREEDY = Sampling(max_new_tokens=40, temperature=0)


@pytest.fixture(scope="module")
def expected(converted):
    model = oracle(converted / "base")
    return [greedy_answer(model, prompt, 40) for prompt in PROMPTS]


@pytest.fixture(
    params=[(b, m) for b in ("torch", "onnxruntime") for m in ("verify", "autoregressive")],
    ids="-".join,
)
def load(request, converted):
    backend, method = request.param
    return lambda **options: Engine.load(
        converted, backend=backend, precision="fp32", method=method, **options
    )


def answers(results):
    return [result.token_ids for result in results]


def test_alone_and_then_from_a_warm_prefix_cache(load, expected):
    engine = load()
    cold = [engine.generate([prompt], GREEDY)[0] for prompt in PROMPTS]
    warm = engine.generate(PROMPTS, GREEDY)
    assert answers(cold) == answers(warm) == expected
    assert [result.cached_tokens for result in cold] == [0] * 6
    assert [result.cached_tokens for result in warm] == [0, 0, 0, 16, 32, 64]


@pytest.mark.parametrize("chunk_size", [1, 7, 256])
def test_in_a_batch_with_any_chunk_size(load, expected, chunk_size):
    assert answers(load(chunk_size=chunk_size).generate(PROMPTS, GREEDY)) == expected


def test_after_preemption(load, expected):
    engine = load(kv_cache_tokens=144)
    assert answers(engine.generate(PROMPTS, GREEDY)) == expected
    assert engine.loop.scheduler.num_preemptions > 0
    assert all_pages_are_back(engine.loop)


def test_a_seeded_answer_depends_on_neither_batch_nor_width_nor_back_end(load, converted):
    warm = Sampling(max_new_tokens=30, temperature=0.1, top_p=0.9, top_k=50, seed=7)
    plain = Engine.load(converted, backend="torch", method="autoregressive")
    (alone,) = plain.generate([PROMPTS[1]], warm)
    others = [Sampling(max_new_tokens=60, temperature=1.5), replace(warm, seed=8)]
    beside = load(kv_cache_tokens=160).generate(
        [PROMPTS[5], PROMPTS[1], PROMPTS[1]], [*others, warm]
    )
    assert beside[2].token_ids == alone.token_ids != beside[1].token_ids


def test_answers_without_a_seed_differ(llama):
    first, second = Engine.load(llama).generate(
        [PROMPTS[1]] * 2, Sampling(max_new_tokens=20, ignore_eos=True)
    )
    assert first.token_ids != second.token_ids


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps_per_block": 2},
        {"steps_per_block": 8, "threshold": 0.5},
        {"block_size": 1},
        {"block_size": 8},
    ],
)
def test_denoising_saves_steps_and_its_settings_change_no_token(
    converted, expected, backend, options
):
    results = Engine.load(converted, backend=backend, precision="fp32").generate(
        PROMPTS, replace(GREEDY, **options)
    )
    assert answers(results) == expected
    tokens, steps = sum(map(len, expected)), sum(result.steps for result in results)
    assert tokens / (1 + min(3, options.get("block_size", 3))) < steps < tokens / 1.15


def test_autoregressive_takes_one_step_for_each_token(converted):
    (result,) = Engine.load(converted, method="autoregressive", chunk_size=8).generate(
        [PROMPTS[5]], GREEDY
    )
    assert result.steps == len(result.token_ids)


def test_the_stop_id_is_included_and_ignore_eos_goes_past_it(converted, expected):
    stop = expected[1][4]
    engine = Engine.load(converted, precision="fp32", stop_token_ids=[stop])
    stopped, full = engine.generate([PROMPTS[1]] * 2, [GREEDY, replace(GREEDY, ignore_eos=True)])
    assert (stopped.token_ids, stopped.finish_reason) == (
        expected[1][: expected[1].index(stop) + 1],
        "stop",
    )
    assert (full.token_ids, full.finish_reason) == (expected[1], "length")


def test_with_no_limit_an_answer_fills_the_context_and_the_cache(load):
    (result,) = load(kv_cache_tokens=48).generate(
        [PROMPTS[1]], Sampling(temperature=0, ignore_eos=True)
    )
    assert len(result.token_ids) == 43


def test_drafting_goes_on_past_the_denoisers_window(converted):
    (prompt,) = random_prompts([420])
    (result,) = Engine.load(converted, precision="fp32").generate([prompt], GREEDY)
    assert result.token_ids == greedy_answer(oracle(converted / "base"), prompt, 40)
    assert result.steps < 40


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "empty"),
        ([264], "token id 264"),
        ([-1], "token id -1"),
        ("hi", "token id 'h'"),
        ([1] * 500, "maximum context length is 512"),
    ],
)
def test_a_bad_prompt_is_refused_and_leaves_nothing_queued(llama, prompt, cause):
    engine = Engine.load(llama, backend="torch")
    with pytest.raises(RequestError, match=cause):
        engine.generate([PROMPTS[1], prompt], GREEDY)
    assert not engine.loop.busy


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": -2},
        {"max_new_tokens": 0},
        {"threshold": 2},
        {"seed": 1.5},
    ],
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        Sampling(**setting)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "verify"}, "mercury convert"),
        ({"method": "guess"}, "'guess' is not available"),
        ({"backend": "tensorrt"}, "tensorrt needs a CUDA device"),
        ({"backend": "onnxruntime", "precision": "bf16"}, "cannot run precision 'bf16'"),
        ({"max_model_len": 513}, "trained for 512"),
        ({"max_model_len": 100, "kv_cache_tokens": 64}, "kv_cache_tokens is 64"),
        ({"chunk_size": 0}, "chunk_size must be 1 or more"),
    ],
)
def test_an_impossible_load_says_why(llama, options, cause):
    with pytest.raises(MercuryError, match=cause):
        Engine.load(llama, **options)


def test_the_torch_engine_needs_no_other_runtime_and_telemetry_is_off(llama):
    program = f"""
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY")
for name in ("ray", "pydantic", "onnx", "onnxruntime", "tokenizers", "transformers", "huggingface_hub"):
    sys.modules[name] = None
from mercury_engines import Engine, Sampling
engine = Engine.load({str(llama)!r}, backend="torch", precision="fp32")
(result,) = engine.generate([[1]], Sampling(max_new_tokens=2, ignore_eos=True))
print(result.steps, os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["2", "1"]
