"""Checks on a real GPU what other tests check with Triton's interpreter and with fakes."""

import warnings
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from mercury_engines.backends.tensorrt.library import installed
from tests.support import goldens

pytestmark = pytest.mark.gpu
NEEDS_TENSORRT = pytest.mark.skipif(not installed(), reason="TensorRT is not installed")
BACKENDS = [
    *(
        pytest.param(f, {"kernels": k}, id=f"{f}-{k}")
        for f in goldens.FAMILIES
        for k in ("triton", "plain")
    ),
    *(
        pytest.param(f, {"backend": "tensorrt"}, id=f"{f}-tensorrt", marks=NEEDS_TENSORRT)
        for f in goldens.DENSE
    ),
]
load = partial(goldens.load_golden, kv_cache_tokens=2048)


@pytest.mark.parametrize(("family", "options"), BACKENDS)
def test_fp32_gives_the_goldens_and_bf16_stays_close(family, options):
    engine = load(family, **options)
    goldens.check_logits(engine, family)
    goldens.check_generations(engine, family)
    if graph_runner := getattr(engine.loop.backend, "graph_runner", None):
        assert graph_runner.counts.replays > graph_runner.counts.failures == 0
    assert goldens.median_error(load(family, precision="bf16", **options), family) < 0.15


@pytest.mark.parametrize("family", goldens.FAMILIES)
def test_flash_attn_stays_close(family):
    pytest.importorskip("flash_attn")
    assert goldens.median_error(load(family, precision="bf16", kernels="flash-attn"), family) < 0.15


def test_a_warm_step_waits_for_the_device_once(monkeypatch):
    """That wait is for an event. torch warns of every other kind, but not of that one."""
    engine, (prompts, settings, _) = load("sdar", kernels="triton"), goldens.generations("sdar")
    sampling = replace(settings[0], temperature=0.7, top_p=0.9, seed=1)
    for _ in range(3):
        engine.generate(prompts[:1], sampling)
    waits, wait = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(wait(event)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            (result,) = engine.generate(prompts[:1], sampling)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not [each for each in caught if "called a synchronizing" in str(each.message)]
    assert len(waits) == result.steps


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
@pytest.mark.parametrize("family", ["sdar", "llada2_moe"])
def test_two_gpus_give_the_goldens(family):
    with closing(load(family, kernels="triton", tensor_parallel_size=2)) as engine:
        goldens.check_generations(engine, family)
