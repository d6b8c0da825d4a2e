"""The torch back end's CUDA path, with Triton's interpreter and a fake of CUDA graphs."""

import json
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda import graph_runner
from mercury_engines.backends.cuda.packing import bucket, padded_rows
from mercury_engines.backends.selection import candidates
from mercury_engines.backends.torch.backend import TorchBackend
from mercury_engines.benchmark.shapes import SHAPES
from mercury_engines.devices import Gpu
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.options import EngineOptions
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.goldens import generations, load_golden
from tests.support.pretend_flash import flash_attn_with_kvcache, pretend_flash
from tests.support.scripted import run_to_end

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # Padding rows hold garbage.
]
SMALL = {"kv_cache_tokens": 512, "self_check": False}


@pytest.mark.parametrize("family", ["sdar", pytest.param("llada2_moe", marks=pytest.mark.slow)])
def test_replayed_graphs_give_the_goldens_tokens(family, gpu):
    engine, (prompts, settings, expected) = load_golden(family, **SMALL), generations(family)
    assert engine.choice.kernels == "triton"
    (result,) = engine.generate(prompts[:1], settings[0])
    assert result.token_ids == expected[0]
    assert gpu.replays > 0


@pytest.mark.parametrize("name", ["nemotron_labs_diffusion", "gemma", "converted"])
@pytest.mark.slow
def test_the_triton_kernels_pass_the_self_check(gemma, converted, name):
    options = {"backend": "torch", "kernels": "triton", "precision": "fp32", "kv_cache_tokens": 64}
    if folder := {"gemma": gemma[0], "converted": converted}.get(name):
        engine = Engine.load(folder, **options)
    else:
        engine = load_golden(name, **options)
    assert not any(plane.any() for layer in engine.loop.backend.kv_cache.layers for plane in layer)


def backends(folder, **options):
    return [
        Engine.load(folder, kernels=kernels, precision="fp32", **SMALL | options).loop.backend
        for kernels in ("triton", "plain")
    ]


def assert_same_passes(found, expected, passes):
    for lengths in passes:
        spans = [Span.causal(tokens, [], 0) for tokens in random_prompts(lengths)]
        torch.testing.assert_close(found.forward(spans), expected.forward(spans), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_graphs_are_bounded(llama, gpu, monkeypatch):
    monkeypatch.setattr(graph_runner, "_MAX_GRAPHS", 1)
    assert_same_passes(*backends(llama), [[1], [1], [2], [2], [1], [1], [1]])
    assert (gpu.captures, gpu.replays) == (3, 1)


def test_a_graph_outlives_the_growth_of_buffers_and_serves_any_batch_of_its_size(llama, gpu):
    assert_same_passes(*backends(llama), [[4], [3], [7], [2, 1, 1], [1, 3]])
    assert (gpu.captures, gpu.replays) == (1, 2)


def test_no_graph_is_captured_when_they_are_turned_off(llama, gpu):
    assert_same_passes(*backends(llama, cuda_graphs=False), [[1]] * 3)
    assert (gpu.captures, gpu.replays) == (0, 0)


def test_a_failed_capture_costs_only_its_own_shape(llama, gpu):
    found, expected = backends(llama)
    gpu.capture_fails = True
    assert_same_passes(found, expected, [[1]] * 2)
    gpu.capture_fails = False
    assert_same_passes(found, expected, [[1], [2], [2], [2]])
    assert found.graph_runner.counts == graph_runner.GraphCounts(captures=1, replays=1, failures=1)
    assert not gpu.open_pools


@pytest.mark.parametrize("has_faulted", [False, True])
@pytest.mark.parametrize("quality", ["high", "instant"])
def test_a_failed_step_ends_the_engine_only_if_the_gpu_has_faulted(
    llama, gpu, has_faulted, quality
):
    engine = Engine.load(llama, kernels="plain", draft_model=llama, **SMALL)

    def fail(spans):
        gpu.has_faulted = has_faulted
        raise RuntimeError("a kernel failed")

    loop = engine.loop.draft if quality == "instant" else engine.loop
    loop.backend.forward = fail
    with pytest.raises(RuntimeError, match="a kernel failed"):
        engine.generate([[1, 2, 3]], Sampling(quality=quality))
    assert engine.loop.is_alive != has_faulted


def launches(folder, layers, precision, monkeypatch):
    """Counts the kernel launches of one forward pass at SDAR-8B's sizes, using meta tensors."""
    from triton.runtime.interpreter import GridExecutor

    from mercury_engines.backends.torch.cuda_backend import CudaBackend

    (folder / "config.json").write_text(
        json.dumps(SHAPES["sdar-8b"] | {"num_hidden_layers": layers})
    )
    model, meta, names = Model(ModelSource(folder, dummy=True)), torch.device("meta"), []
    model.read = lambda name: torch.empty(model.shapes[name], device=meta)
    gpu = Gpu(meta, "H100", 90, 132)
    backend = CudaBackend(model, 4, 16, torch.bfloat16, gpu, precision=precision)
    monkeypatch.setattr(
        GridExecutor, "__call__", lambda own, *_, **__: names.append(own.fn.__name__)
    )

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and "empty" not in func.__name__:
                names.append(func.__name__)
            return func(*args, **kwargs or {})

    with Counting():
        backend.forward([Span.causal([1] * 4, [], 0)])
    return Counter(names)


@pytest.mark.parametrize("precision", ["bf16", "int4"])
def test_a_layer_takes_nine_launches(tmp_path, monkeypatch, precision):
    one, two = (launches(tmp_path, layers, precision, monkeypatch) for layers in (1, 2))
    assert (two - one).total() == 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"head_dim": 64}),
        (
            "qwen3_moe",
            {
                "head_dim": 32,
                "num_experts": 4,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 32,
            },
        ),
    ],
)
def test_a_quantised_pass_equals_eager_torch(tmp_path, family, sizes):
    from mercury_engines.backends.torch.cuda_backend import CudaBackend

    model, cpu = (
        Model(ModelSource(write_checkpoint(tmp_path, family, **sizes))),
        torch.device("cpu"),
    )
    found = CudaBackend(model, 4, 16, torch.float32, Gpu(cpu, "", 90, 4), precision="int8")
    devices = [cpu] * model.config.num_layers
    expected = TorchBackend(model, 4, 16, torch.float32, devices, precision="int8")
    assert_same_passes(found, expected, [[2, 1]] * 3)


def test_flash_attn_is_used_where_asked_for_and_refused_where_it_is_wrong(monkeypatch):
    def load(**options):
        return load_golden("sdar", precision="bf16", kv_cache_tokens=512, **options)

    pretend_flash(monkeypatch)
    options = EngineOptions(backend="torch", precision="bf16")
    assert [choice.kernels for choice in candidates(options, None)] == ["triton", "plain"]
    assert load(kernels="flash-attn").loop.backend.kv_cache.page_size == 256

    pretend_flash(monkeypatch, lambda q, k, v, **o: flash_attn_with_kvcache(q, v, k, **o))
    with pytest.raises(MercuryError, match="flash-attn kernels in bf16 failed its self-check"):
        load(kernels="flash-attn")


def test_the_kv_cache_takes_what_is_free_after_the_weights_and_a_step(llama, gpu):
    def cache_bytes(free, **options):
        gpu.free_bytes = free
        engine = Engine.load(
            llama,
            backend="torch",
            precision="fp32",
            self_check=False,
            max_sequences=4096,
            **options,
        )
        return sum(plane.nbytes for layer in engine.loop.backend.kv_cache.layers for plane in layer)

    assert cache_bytes(200 * 10**6) - cache_bytes(100 * 10**6) == pytest.approx(
        90 * 10**6, rel=0.001
    )
    assert cache_bytes(200 * 10**6, gpu_memory_utilization=0.45) == cache_bytes(100 * 10**6)
    with pytest.raises(MercuryError, match=r"too little GPU memory.* lower max_model_len"):
        cache_bytes(100 * 10**6, kv_cache_tokens=10**6)
    with pytest.raises(MercuryError, match=r"too little GPU memory.* raise tensor_parallel_size"):
        cache_bytes(10**6)


def test_positions_beyond_a_steps_budget_wait(monkeypatch):
    monkeypatch.setattr("mercury_engines.assembly.MAX_STEP_TOKENS", 100)
    engine, sizes = load_golden("llada", kernels="plain", **SMALL), []
    forward = engine.loop.backend.forward
    engine.loop.backend.forward = lambda s: (
        sizes.append(sum(len(x.tokens) for x in s)) or forward(s)
    )
    growing = Sampling(
        max_new_tokens=64, canvas=16, block_size=16, denoising_steps=4, ignore_eos=True
    )
    for index in range(6):
        engine.loop.add(EngineRequest(str(index), [1, 2, index + 3], growing))
    assert [each[-1].finish_reason for each in run_to_end(engine.loop).values()] == ["length"] * 6
    assert 67 < max(sizes) <= 100


def test_buckets_are_few_and_waste_little():
    assert all(size <= bucket(size) < (1.5 if size > 32 else 2) * size for size in range(1, 5000))
    assert len(set(map(bucket, range(1, 4097)))) == 20


def test_graphs_are_few_and_pad_little():
    rows = [padded_rows(size) for size in (3, 20, 33, 130, 320, 2000, 2100)]
    assert rows == [4, 32, 48, 160, 320, 2048, 2100]
    assert len(set(map(padded_rows, range(1, 2049)))) == 44
