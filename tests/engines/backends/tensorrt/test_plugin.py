"""The attention plugin, tensor parallelism and `auto`'s timing, on a fake TensorRT."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends import timing
from mercury_engines.backends.base import Span
from mercury_engines.backends.cuda.packing import PassShape, Rotation, pack
from mercury_engines.backends.parallel import group
from mercury_engines.backends.selection import candidates
from mercury_engines.backends.tensorrt import plans, plugin, ranges
from mercury_engines.backends.tensorrt.backend import TensorRtBackend
from mercury_engines.backends.tensorrt.loader import TensorRtLoader, TensorRtRank
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.optimize.job import QuantTarget, optimize
from mercury_engines.options import EngineOptions
from mercury_engines.progress import silent
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.goldens import GOLDENS, load_golden, stored_logits
from tests.support.pretend_tensorrt import pretend_tensorrt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows hold garbage.
SMALL = {"kv_cache_tokens": 256, "precision": "fp32"}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MERCURY_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def small(tmp_path):
    return write_checkpoint(tmp_path / "small", "qwen3", num_hidden_layers=1, head_dim=16)


@pytest.fixture
def trt(small, gpu, monkeypatch):
    monkeypatch.setattr(plugin, "_PROGRAMS", 8)  # The interpreter runs programs one by one.
    return pretend_tensorrt(monkeypatch, plugins=True)


def test_plans_with_the_plugin_answer_as_torch_does(small, trt, gpu):
    prompts, sampling = random_prompts([70, 3]), Sampling(max_new_tokens=5, temperature=0)
    options = SMALL | {"method": "autoregressive"}
    engine = Engine.load(small, backend="tensorrt", **options)
    assert str(engine.choice) == "tensorrt with plugin kernels"
    assert engine.generate(prompts, sampling) == Engine.load(
        small, kernels="plain", **options
    ).generate(prompts, sampling)
    assert gpu.replays


def test_a_whole_step_is_one_pass_at_any_context():
    config = Model(locate(GOLDENS / "sdar")).config
    spans = [Span.causal([0] * 8, [], 30000)] * 64 + [Span.causal([0] * 256, [], 0)]

    def passes(kind):
        profiles = replace(kind.of(config, "block", 32768, 256), keys=2**18).profiles("decoder")
        return len(ranges.split_into_passes(spans, profiles))

    assert (passes(ranges.PluginRanges), passes(ranges.Ranges)) == (1, 9)


def test_tensorrts_own_attention_takes_over_if_the_plugin_does_not_build(small, trt, monkeypatch):
    monkeypatch.setattr(plugin, "register", lambda library: 1 / 0)
    choice = Engine.load(small, backend="tensorrt", **SMALL).choice
    assert (str(choice), "not tensorrt with plugin kernels" in choice.reason) == ("tensorrt", True)


@pytest.mark.parametrize(("seconds", "winner"), [(0.001, "tensorrt"), (0.003, "torch")])
def test_auto_takes_the_faster_and_times_them_only_once(small, gpu, monkeypatch, seconds, winner):
    pretend_tensorrt(monkeypatch)
    timed = []

    def step_seconds(backend, options):
        timed.append(isinstance(backend, TensorRtBackend))
        return seconds if timed[-1] else 0.002

    monkeypatch.setattr(timing, "step_seconds", step_seconds)
    for _ in range(2):
        engine = Engine.load(small, self_check=False, **SMALL)
        assert (engine.backend, "2.0 ms with torch" in engine.reason) == (winner, True)
    assert timed == [False, True]


def test_a_step_is_timed_on_a_real_back_end():
    assert 0 < timing.step_seconds(load_golden("sdar").loop.backend, EngineOptions(context=40)) < 60


def test_a_build_that_would_be_killed_is_refused_before_it_starts(small, trt, monkeypatch):
    monkeypatch.setattr(plans, "usable_memory", lambda: 10**5)
    with pytest.raises(MercuryError, match=r"needs about .* GB of host memory"):
        Engine.load(small, backend="tensorrt", **SMALL)
    assert not trt.builds


@pytest.mark.slow
def test_int4_is_exported_in_the_groups_that_it_was_rounded_in(tmp_path, request):
    import onnx

    from mercury_engines.backends.onnx.export import export

    folder = write_checkpoint(
        tmp_path / "wide", "llama", num_hidden_layers=1, intermediate_size=128
    )
    for size in (32, 64):
        target = QuantTarget(group_size=size, answer_tokens=8)
        optimize(Model(locate(folder)), random_prompts([8] * 4), tmp_path / str(size), target)
        export(Model(locate(tmp_path / str(size))), "int4", tmp_path, fused_attention=True)
        nodes = onnx.load(tmp_path / "decoder.onnx").graph.node
        assert {a.i for node in nodes for a in node.attribute if a.name == "block_size"} == {size}
    request.getfixturevalue("trt")
    with pytest.raises(MercuryError, match="optimize --group-size 64"):
        Engine.load(tmp_path / "32", backend="tensorrt", kv_cache_tokens=256, self_check=False)


def test_two_ranks_plans_together_give_the_goldens_logits(gpu, monkeypatch):
    pretend_tensorrt(monkeypatch)
    gpu.gpus, model = 2, Model(locate(GOLDENS / "sdar"))
    sizes = {"tensor_parallel_size": 2, "method": "block", "context": 64, **SMALL}
    options = EngineOptions(backend="tensorrt", **sizes)
    (choice,) = candidates(options, model)
    TensorRtLoader("tensorrt").build(model, choice, options, silent)
    barrier, parts = threading.Barrier(2, timeout=30), {}
    spans, expected = stored_logits("sdar")
    span = Span.causal(spans[0].tokens, [], 0)
    span = replace(span, visible_until=spans[0].visible_until)

    def all_reduce(x):
        parts[threading.get_ident()] = x
        barrier.wait()
        total = sum(parts.values())
        barrier.wait()
        return total

    def run(index):
        """The fake's streams are for one thread, so the plans' graphs are run directly."""
        rank = TensorRtRank(model, choice, options, index)
        rank.load(2)
        decoder, head = (engine.session for engine in rank.backend.runner._engines.values())
        decoder.all_reduce = all_reduce
        inputs = pack([span], PassShape.of([span], 16), 16)
        cos, sin, _ = Rotation.at(torch.tensor(span.positions), model.config.attention[0].rope)
        seen = np.arange(len(span.tokens)) < np.array(span.visible_until)[:, None]
        inputs |= {"cos.0": cos.numpy(), "sin.0": sin.numpy()}
        inputs |= {"mask.0": np.pad(seen, ((0, 0), (16, 0)))[None, None]}
        inputs |= {name: plane.numpy() for name, plane in rank.backend._planes.items()}
        return head.run(None, {"hidden": decoder.run(None, inputs)[0]})[0]

    with ThreadPoolExecutor(2) as pool:
        found = torch.from_numpy(np.hstack(list(pool.map(run, range(2)))))
    torch.testing.assert_close(found, expected[: len(found)], atol=2e-3, rtol=0)


def test_a_rank_drops_its_graphs_first_and_does_not_wait_for_ever_for_nccl(monkeypatch):
    events, never = [], threading.Event()
    monkeypatch.setattr(group, "_ABORT_SECONDS", 0.2)
    rank, stuck = TensorRtRank.__new__(TensorRtRank), group.Group.__new__(group.Group)
    stuck._group = type(
        "Nccl", (), {"abort": lambda self: events.append("abort") or never.wait()}
    )()
    rank.group, rank.backend = (
        stuck,
        type("Backend", (), {"close": lambda self: events.append("graphs")})(),
    )
    rank.close()
    never.set()
    assert events == ["graphs", "abort"]
