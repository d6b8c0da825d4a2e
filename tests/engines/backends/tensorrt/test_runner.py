"""The TensorRT back end, against a fake that runs the same graphs under TensorRT's calling rules."""

import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError, RequestError, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.backends.tensorrt import ranges
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import edit_json, random_prompts
from tests.support.goldens import DENSE, check_generations, check_logits, generations, load_golden
from tests.support.pretend_gpu import reads_by_step
from tests.support.pretend_tensorrt import pretend_tensorrt
from tests.support.scripted import all_pages_are_back, run_to_end, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows hold garbage.
SMALL = {"kv_cache_tokens": 1024}
GREEDY = Sampling(max_new_tokens=20, temperature=0, ignore_eos=True)


@pytest.fixture(autouse=True)
def trt(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("MERCURY_CACHE_DIR", str(tmp_path / "cache"))
    return pretend_tensorrt(monkeypatch)


def load(folder, backend="tensorrt", **options):
    kernels = {"kernels": "plain"} if backend == "torch" else {}
    return Engine.load(folder, backend=backend, precision="fp32", **SMALL | kernels | options)


@pytest.mark.parametrize("family", DENSE)
def test_tensorrt_passes_the_goldens_mostly_by_replaying_graphs(family, gpu, trt):
    engine = load_golden(family, "tensorrt", **SMALL)
    check_logits(engine, family)
    check_generations(engine, family)
    assert gpu.replays > trt.enqueues > gpu.captures > 0


def test_a_converted_model_drafts_and_answers_as_on_torch(converted):
    prompts = random_prompts([5, 40, 300])
    assert load(converted).generate(prompts, GREEDY) == load(converted, "torch").generate(
        prompts, GREEDY
    )


def test_plans_run_without_graphs_when_those_are_turned_off(gpu):
    check_generations(load_golden("sdar", "tensorrt", cuda_graphs=False, **SMALL), "sdar")
    assert (gpu.captures, gpu.replays) == (0, 0)


def test_plain_calls_take_over_when_capture_fails(gpu, caplog):
    gpu.capture_fails = True
    engine = load_golden("sdar", "tensorrt", **SMALL)
    check_generations(engine, "sdar")
    assert gpu.replays == 0
    assert not gpu.open_pools
    assert (
        caplog.text.count("runs without a CUDA graph")
        == engine.loop.backend.graph_runner.counts.failures
        > 0
    )


def test_a_batch_beyond_every_profile_runs_as_several_passes(llama, monkeypatch):
    monkeypatch.setattr(ranges, "_MAX_KEYS", 2048)  # 32 cached keys each, if there are 64 spans.
    spans = [Span.causal(tokens, range(1, 9), cached) for tokens, cached in zip(
        random_prompts([1, 3, 200, 2, 90] * 30), [0, 100, 5, 20, 128] * 30, strict=True
    )]  # fmt: skip
    found, expected = (load(llama, name).loop.backend for name in ("tensorrt", "torch"))
    kv = torch.randn(128, found.forward(spans[:1]).kv.shape[1])
    for backend in (found, expected):
        backend.kv_cache.commit(kv, range(16, 144))
    torch.testing.assert_close(found.forward(spans), expected.forward(spans), atol=1e-4, rtol=0)


def test_a_span_too_wide_for_the_plans_fails_alone():
    engine = load_golden("sdar", "tensorrt", **SMALL)
    prompts, settings, expected = generations("sdar")
    engine.loop.add(EngineRequest("wide", prompts[0], replace(GREEDY, block_size=512)))
    engine.loop.add(EngineRequest("usual", prompts[0], settings[0]))
    outputs = run_to_end(engine.loop)
    assert isinstance(outputs["wide"][-1].error, RequestError)
    assert tokens_of(outputs["usual"]) == expected[0]


@pytest.mark.parametrize("backend", ["tensorrt", "torch"])
def test_a_step_that_is_not_finite_fails_only_its_own_requests(llama_copy, backend):
    tensors = load_file(llama_copy / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"].index_fill(
        0, torch.tensor(263), torch.nan
    )
    save_file(tensors, llama_copy / "model.safetensors")
    edit_json(llama_copy / "config.json", tie_word_embeddings=False)
    engine = load(llama_copy, backend, **{"kernels": "triton"} if backend == "torch" else {})
    short = replace(GREEDY, max_new_tokens=3)
    (expected,) = engine.generate([[4, 5, 6]], short)
    prompts = {"bad": [263, 2], "good": [4, 5, 6], "bad too": [1, 263], "other": [7]}
    for name, prompt in prompts.items():
        engine.loop.add(EngineRequest(name, prompt, short))
    outputs = run_to_end(engine.loop)
    assert [name for name, each in outputs.items() if each[-1].error] == ["bad", "bad too"]
    assert tokens_of(outputs["good"]) == expected.token_ids
    assert engine.generate([[4, 5, 6]], short)[0].token_ids == expected.token_ids
    assert all_pages_are_back(engine.loop)


@pytest.mark.parametrize(
    ("family", "method", "copies"),
    [
        ("sdar", None, 1),
        ("llada", None, 1),
        ("fast_dllm_v2", None, 1),
        ("nemotron_labs_diffusion", "verify", 2),
    ],
)
def test_each_pass_ends_in_one_small_copy_to_the_host(family, method, copies):
    engine = load_golden(family, "tensorrt", method=method, **SMALL)
    prompts = [[token % 240 for token in prompt] for prompt in random_prompts([9, 30, 17])]
    settings = [
        GREEDY,
        replace(GREEDY, temperature=0.8, top_p=0.9, seed=1),
        replace(GREEDY, quality="low", logprobs=2, frequency_penalty=0.5, repetition_penalty=1.2),
    ]
    expected = engine.generate(prompts, settings)

    reads = reads_by_step(engine)
    assert [r.token_ids for r in engine.generate(prompts, settings)] == [
        r.token_ids for r in expected
    ]
    assert max(map(len, reads)) == copies
    assert max(map(max, reads)) < 1500


@pytest.mark.parametrize(
    "call",
    [
        "build_serialized_network",
        "deserialize_cuda_engine",
        "create_execution_context",
        "set_optimization_profile_async",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_every_failed_call_is_an_error_with_tensorrts_cause(llama, trt, call):
    trt.failing.add(call)
    with pytest.raises(MercuryError, match=f"TensorRT could not .*: {call}: it was told to fail"):
        load(llama)


def test_a_plan_that_is_silently_wrong_fails_if_asked_for_and_falls_back_if_not(
    llama, trt, caplog, monkeypatch
):
    # This is what a machine without Triton offers.
    monkeypatch.setattr(
        "mercury_engines.backends.torch.loader._kernels_obstacle",
        lambda *_: "triton is not installed",
    )
    assert load(llama, "auto").backend == "tensorrt"
    trt.skew = 0.05
    with pytest.raises(MercuryError, match="tensorrt in fp32 failed its self-check"):
        load(llama)
    with caplog.at_level(logging.WARNING):
        engine = load(llama, "auto")
    assert (engine.backend, engine.choice.kernels) == ("torch", "plain")
    assert "not tensorrt, because tensorrt in fp32 failed its self-check" in engine.reason
    assert "Falling back from tensorrt" in caplog.text
