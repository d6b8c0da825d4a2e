"""The head, the sampler and the drafters as CUDA graphs, which must answer as the CPU does."""

import gc
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch

from mercury_engines import Engine, Sampling, kernels
from mercury_engines.backends.base import CapturableCall
from mercury_engines.backends.cuda.graph_runner import GraphRunner
from mercury_engines.drafters.dflash import DFlashDrafter
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import random_prompts
from tests.support.goldens import GOLDENS, load_golden
from tests.support.pretend_gpu import leaving_on_device, reads_by_step
from tests.support.pretend_tensorrt import pretend_tensorrt
from tests.support.scripted import run_to_end

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows hold garbage.
SMALL = {"precision": "fp32", "kv_cache_tokens": 1024, "self_check": False}
EAGER = {"backend": "torch", "kernels": "plain"}
GREEDY = Sampling(max_new_tokens=20, temperature=0, ignore_eos=True)
MIXED = [
    GREEDY,
    replace(GREEDY, temperature=0.8, top_p=0.9, seed=1, min_p=0.05, repetition_penalty=1.2),
    replace(GREEDY, temperature=0.5, top_k=5, seed=2, quality="low", frequency_penalty=0.5),
]
PROMPTS = [[token % 60 for token in prompt] for prompt in random_prompts([9, 30, 17])]


@pytest.fixture(autouse=True)
def trt(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("MERCURY_CACHE_DIR", str(tmp_path / "cache"))
    pretend_tensorrt(monkeypatch)


def replays_by_name(engine):
    """Returns a counter of the replays of each capturable call from now on."""
    backend, counts = engine.loop.backend, Counter()
    run = backend.run

    def counted(call):
        before = backend.graph_runner.counts.replays
        result = run(call)
        assert not backend.graph_runner.counts.failures
        counts[call.function.__name__] += backend.graph_runner.counts.replays - before
        return result

    backend.run = counted
    return counts


def test_a_graph_takes_new_values_and_any_number_of_rows_up_to_its_own(gpu):
    def scaled(power, states, arrays):
        return states**power * arrays["factors"][arrays["owner"]]

    runner = GraphRunner(torch.device("cpu"), torch.float32)
    for rows, power in ((4, 2), (3, 2), (4, 2), (3, 2), (4, 3)):
        arrays = {"factors": torch.rand(3, 1).numpy(), "owner": torch.randint(3, (rows,)).numpy()}
        call = CapturableCall(scaled, (power,), torch.rand(rows, 5), arrays)
        assert torch.equal(runner.run_capturable(call).cpu(), call.run_eagerly())
    assert (gpu.captures, gpu.replays) == (1, 2)


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_head_and_the_sampler_replay_with_every_option(is_fused, monkeypatch):
    settings = [replace(each, logprobs=2, credit=True) for each in MIXED[:2]] + MIXED[2:]
    settings = [replace(each, max_new_tokens=48) for each in settings]
    expected = load_golden("sdar", **SMALL | EAGER).generate(PROMPTS, settings)
    monkeypatch.setattr(kernels, "are_available", lambda device: is_fused)
    engine = load_golden("sdar", "tensorrt", **SMALL)
    replays, reads = replays_by_name(engine), reads_by_step(engine)
    found = engine.generate(PROMPTS, settings)
    assert [result.token_ids for result in found] == [result.token_ids for result in expected]
    assert [each.value for each in found[1].logprobs] == pytest.approx(
        [each.value for each in expected[1].logprobs], abs=1e-3
    )
    assert replays["_head_and_sampler"] > len(reads) / 3
    assert max(map(len, reads)) == 1


@pytest.mark.parametrize(
    ("settings", "num_reads"),
    [
        (MIXED, 2),
        ([replace(GREEDY, denoising_steps=12, ignore_eos=False), GREEDY, GREEDY], 2),
        ([replace(GREEDY, prediction=PROMPTS[1]), replace(MIXED[2], steps_per_block=2), GREEDY], 3),
    ],
    ids=["sampled", "step cap", "prediction and two passes"],
)
def test_a_denoiser_drafts_as_on_a_cpu_with_one_read_for_each_pass(converted, settings, num_reads):
    expected = Engine.load(converted, **SMALL | EAGER).generate(PROMPTS, settings)
    engine = Engine.load(converted, backend="tensorrt", **SMALL)
    replays, reads = replays_by_name(engine), reads_by_step(engine)
    assert engine.generate(PROMPTS, settings) == expected
    assert replays["_read_out_all"] > 0
    assert max(map(len, reads)) == num_reads


@pytest.mark.slow
def test_a_denoiser_drafts_the_same_on_the_triton_kernels(converted, monkeypatch):
    settings = [replace(each, max_new_tokens=10) for each in MIXED[::2]]
    expected = Engine.load(converted, **SMALL | EAGER).generate(PROMPTS[::2], settings)
    monkeypatch.setattr(kernels, "are_available", lambda device: True)
    engine = Engine.load(converted, kernels="triton", **SMALL)
    replays = replays_by_name(engine)
    assert engine.generate(PROMPTS[::2], settings) == expected
    assert replays["_read_out_all"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "name"), [("z-lab", "_head_and_sampler"), ("speculators", "_dspark")]
)
def test_dflash_and_dspark_draft_as_on_a_cpu_with_one_read(layout, name, monkeypatch):
    def generate(engine):
        drafts, draft = [], engine.drafter.draft
        engine.drafter.draft = lambda *given: drafts.append(draft(*given)) or drafts[-1]
        return engine.generate(PROMPTS[:1], replace(MIXED[1], max_new_tokens=9)), [
            [each.tokens for each in own] for own in drafts
        ]

    monkeypatch.setattr(DFlashDrafter, "_gain", lambda self, work: 1.0)
    monkeypatch.setattr(DFlashDrafter, "_worthwhile", lambda *_: [1.0] * 3)
    target, options = (
        GOLDENS / "drafters/target",
        SMALL | {"draft_model": GOLDENS / "drafters" / layout},
    )
    engine = Engine.load(target, kernels="triton", **options)
    replays, reads = replays_by_name(engine), reads_by_step(engine)
    results, drafts = generate(engine)
    assert (results, drafts) == generate(Engine.load(target, **options | EAGER))
    assert any(own for (own,) in drafts)
    assert replays[name] > 0
    assert max(map(len, reads)) == 2


def test_a_draft_models_pass_is_read_once_for_the_whole_batch(llama):
    engine, passes = Engine.load(llama, draft_model=llama, **SMALL | EAGER), []
    backend = engine.loop.draft.backend
    forward = leaving_on_device(backend.forward)
    backend.forward = lambda spans: passes.append(len(spans)) or forward(spans)
    reads, found = reads_by_step(engine), engine.generate(PROMPTS, GREEDY)
    expected = Engine.load(llama, method="autoregressive", **SMALL | EAGER).generate(
        PROMPTS, GREEDY
    )
    assert [result.token_ids for result in found] == [result.token_ids for result in expected]
    assert max(passes) == 3
    assert 0 < sum(map(len, reads)) <= len(passes)


def test_a_graph_keeps_no_request_alive(converted):
    engine = Engine.load(converted, backend="tensorrt", **SMALL)
    sequence = weakref.ref(engine.loop.add(EngineRequest("a", PROMPTS[0], MIXED[1])))
    run_to_end(engine.loop)
    gc.collect()
    assert engine.loop.backend.graph_runner.counts.replays > 0
    assert sequence() is None
