"""The torch back end's CUDA path, with its kernels interpreted and its graphs replayed by a stand-in."""

import pytest
import torch

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda import lane
from mercury_engines.backends.cuda.packing import bucket
from mercury_engines.runtime.request import Request
from tests.support.checkpoints import random_prompts
from tests.support.goldens import generations, load_golden
from tests.support.pretend_flash import flash_attn_with_kvcache, pretend_flash
from tests.support.scripted import run_to_end

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # Rows of padding hold anything.
]
SMALL = {"kv_cache_tokens": 512, "self_check": False}


@pytest.mark.parametrize("family", ["sdar", "llada2_moe"])
def test_replayed_graphs_give_the_goldens_tokens(family, gpu):
    engine, (prompts, settings, expected) = load_golden(family, **SMALL), generations(family)
    assert engine.choice.kernels == "triton"
    (result,) = engine.generate(prompts[:1], settings[0])
    assert result.token_ids == expected[0]
    assert gpu.replays > 0


@pytest.mark.parametrize("name", ["nemotron_labs_diffusion", "gemma", "converted"])
def test_it_passes_the_self_check(gemma, converted, name):
    options = {"backend": "torch", "kernels": "triton", "precision": "fp32", "kv_cache_tokens": 64}
    if folder := {"gemma": gemma[0], "converted": converted}.get(name):
        engine = Engine.load(folder, **options)
    else:
        engine = load_golden(name, **options)
    assert not any(plane.any() for layer in engine.loop.backend.pool.layers for plane in layer)


def test_graphs_are_bounded_and_do_not_outlive_their_buffers(llama, gpu, monkeypatch):
    monkeypatch.setattr(lane, "_MOST_GRAPHS", 1)
    found, expected = (
        Engine.load(llama, kernels=kernels, precision="fp32", **SMALL).loop.backend
        for kernels in ("triton", "plain")
    )
    for tokens in random_prompts([1, 1, 1, 4, 1, 2, 2, 1, 1]):
        spans = [Span.causal(tokens, [], 0)]
        torch.testing.assert_close(found.forward(spans), expected.forward(spans), atol=1e-4, rtol=0)
    assert len(found.lane._graphs) == 1 < gpu.captures


def test_flash_attn_is_used_where_installed_and_left_where_it_is_wrong(monkeypatch):
    def load(**options):
        return load_golden("sdar", precision="bf16", kv_cache_tokens=512, **options)

    pretend_flash(monkeypatch)
    engine = load()
    assert (engine.choice.kernels, engine.loop.backend.pool.page_size) == ("flash-attn", 256)

    pretend_flash(monkeypatch, lambda q, k, v, **o: flash_attn_with_kvcache(q, v, k, **o))
    with pytest.raises(MercuryError, match="flash-attn kernels in bf16 failed its self-check"):
        load(kernels="flash-attn")
    assert "not torch with flash-attn kernels, because" in load().reason


def test_the_pool_takes_what_is_free_after_the_weights_and_a_step(llama, gpu):
    def pool_bytes(free, **options):
        gpu.free_bytes = free
        engine = Engine.load(
            llama, precision="fp32", self_check=False, max_sequences=4096, **options
        )
        return sum(plane.nbytes for layer in engine.loop.backend.pool.layers for plane in layer)

    assert pool_bytes(200 * 10**6) - pool_bytes(100 * 10**6) == pytest.approx(90 * 10**6, rel=0.001)
    assert pool_bytes(200 * 10**6, gpu_memory_utilization=0.45) == pool_bytes(100 * 10**6)
    with pytest.raises(MercuryError, match=r"too little GPU memory.* lower max_model_len"):
        pool_bytes(100 * 10**6, kv_cache_tokens=10**6)
    with pytest.raises(MercuryError, match=r"too little GPU memory.* raise tensor_parallel_size"):
        pool_bytes(10**6)


def test_positions_beyond_a_steps_budget_wait(monkeypatch):
    monkeypatch.setattr("mercury_engines.engine.PASS_POSITIONS", 100)
    engine, sizes = load_golden("llada", kernels="plain", **SMALL), []
    forward = engine.loop.backend.forward
    engine.loop.backend.forward = lambda s: (
        sizes.append(sum(len(x.tokens) for x in s)) or forward(s)
    )
    growing = Sampling(
        max_new_tokens=64, canvas=16, block_size=16, denoising_steps=4, ignore_eos=True
    )
    for index in range(6):
        engine.loop.add(Request(str(index), [1, 2, index + 3], growing))
    assert [each[-1].finish_reason for each in run_to_end(engine.loop).values()] == ["length"] * 6
    assert 67 < max(sizes) <= 100


def test_buckets_are_few_and_waste_little():
    assert all(size <= bucket(size) < (1.5 if size > 32 else 2) * size for size in range(1, 5000))
    assert len(set(map(bucket, range(1, 4097)))) == 20
