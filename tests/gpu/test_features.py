"""Every kind of model and weight on the Triton kernels, with the self-check on and graphs replayed."""

import json

import pytest
import torch

from mercury_engines import Engine, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.benchmark.shapes import SHAPES, ResidentDummy
from mercury_engines.drafters.dflash import DFlashDrafter
from mercury_engines.models.sources.source import ModelSource
from tests.support.checkpoints import greedy_answer, oracle, random_prompts
from tests.support.goldens import GOLDENS

pytestmark = pytest.mark.gpu
PROMPTS = random_prompts([3, 21, 40])
GREEDY = Sampling(max_new_tokens=24, temperature=0, seed=0, ignore_eos=True)


def load(model, kernels="triton", **options):
    sizes = {"precision": "fp32", "kv_cache_tokens": 2048, "max_sequences": 4}
    return Engine.load(model, kernels=kernels, self_check=True, **sizes | options)


def answers(engine, sampling=GREEDY):
    return [result.token_ids for result in engine.generate(PROMPTS, sampling)]


def assert_replayed(engine):
    counts = engine.loop.backend.graph_runner.counts
    assert counts.replays > 0
    assert counts.failures == 0


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_denoiser_drafts_and_changes_no_token(converted, temperature):
    sampling = Sampling(max_new_tokens=24, temperature=temperature, seed=0, ignore_eos=True)
    engine = load(converted)
    results = engine.generate(PROMPTS, sampling)
    expected = answers(load(converted / "base", "plain"), sampling)
    assert [result.token_ids for result in results] == expected
    assert temperature or sum(result.steps for result in results) < 3 * 24
    assert_replayed(engine)


@pytest.mark.parametrize("layout", ["z-lab", "speculators"])
def test_dflash_and_dspark_draft_and_change_no_token(layout, monkeypatch):
    monkeypatch.setattr(DFlashDrafter, "_gain", lambda self, work: 1.0)
    folder, prompts = GOLDENS / "drafters", [[token % 60 for token in prompt] for prompt in PROMPTS]
    engine = load(folder / "target", draft_model=folder / layout)
    plain = load(folder / "target", "plain", method="autoregressive")
    found, expected = (each.generate(prompts, GREEDY) for each in (engine, plain))
    assert [result.token_ids for result in found] == [result.token_ids for result in expected]
    assert_replayed(engine)


def test_diffusion_gemma_equals_eager_torch(request):
    if not hasattr(pytest.importorskip("transformers"), "DiffusionGemmaConfig"):
        pytest.skip("this transformers has no DiffusionGemma")
    folder, _ = request.getfixturevalue("gemma")
    sampling = Sampling(max_new_tokens=24, temperature=0, seed=5, steps_per_block=6)
    engine = load(folder)
    assert answers(engine, sampling) == answers(load(folder, "plain"), sampling)
    assert_replayed(engine)


def test_an_int8_cache_equals_eager_torch(llama):
    engine = load(llama, kv_cache_dtype="int8")
    assert answers(engine) == answers(load(llama, "plain", kv_cache_dtype="int8"))
    assert_replayed(engine)


def test_adapters_in_one_batch_equal_peft(llama, adapters):
    folder, models = adapters
    engine, names = load(llama, adapter_dir=folder), ["all", None, "qv"]
    settings = [Sampling(max_new_tokens=12, temperature=0, adapter=name) for name in names]
    results = engine.generate([PROMPTS[2]] * 3, settings)
    expected = [greedy_answer(models.get(name) or oracle(llama), PROMPTS[2], 12) for name in names]
    assert [result.token_ids for result in results] == expected
    assert_replayed(engine)


@pytest.mark.parametrize("shape", ["sdar-8b", "sdar-30b-a3b"])
@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8", "int4"])
def test_two_layers_of_real_size_equal_eager_torch(tmp_path, shape, precision):
    small = {"num_hidden_layers": 2, "vocab_size": 8192, "num_experts": 16}
    config = {name: small.get(name, value) for name, value in SHAPES[shape].items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = ResidentDummy(ModelSource(tmp_path, dummy=True), torch.device("cuda"))
    (prompt,) = random_prompts([1504])
    pages = list(range(1, 96))

    def logits(engine):
        backend = engine.loop.backend
        backend.kv_cache.commit(
            backend.forward([Span.causal(prompt[:1500], pages, 0)]).kv, range(16, 1516)
        )
        block = Span(prompt[1500:], range(1500, 1504), [1504] * 4, pages, 1500)
        passes = [[block]] * 3 + [[block, Span.causal(prompt[:90], [], 0)]]
        return [backend.head(backend.forward(spans).hidden) for spans in passes]

    engine = load(model, precision=precision)
    for found, expected in zip(
        logits(engine), logits(load(model, "plain", precision=precision)), strict=True
    ):
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < (0.1 if precision == "fp8" else 0.03)
    assert_replayed(engine)
