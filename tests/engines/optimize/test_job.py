"""From a checkpoint to a quantised folder, and from that to every back end."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mercury_engines import Engine, MercuryError, RequestError, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.backends.native.library import usable_sets
from mercury_engines.backends.onnx.backend import OnnxRuntimeBackend
from mercury_engines.backends.onnx.export import export
from mercury_engines.models.config import read_config
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.models.weights.packed import Packed
from mercury_engines.models.weights.quantised import save_weights
from mercury_engines.optimize import fidelity
from mercury_engines.optimize.job import QuantTarget, optimize
from mercury_engines.optimize.samples import sample_of
from mercury_engines.state.request import EngineRequest
from tests.support.checkpoints import edit_json, oracle, random_prompts
from tests.support.goldens import GOLDENS, MASK

PROMPTS = [[token % 90 + 5 for token in prompt] for prompt in random_prompts([12] * 24)]
STORED = Path(__file__).with_name("stored") / "version-1"
# For each family in int4: the range of the KL divergence, and the lowest top-token agreement (chance is 0.01).
# Another processor may round one weight the other way, and error propagation then changes many more. So each
# comment gives the extremes over three instruction sets and six runs with noise of up to 1e-4 on the weights.
# Random weights quantise badly, and only 10 to 48 tokens are scored, so the agreement is coarse.
FIDELITY = {
    "dream": (0.3, 0.9, 0.45),  # 0.47 to 0.63, and 0.58.
    "sdar": (0.8, 2.3, 0.3),  # 1.25 to 1.72, and 0.46.
    "llada2_moe": (1.1, 3.5, 0.08),  # 1.74 to 2.66, and 0.17.
    "gemma": (0.002, 0.016, 0.2),  # 0.0051 to 0.0103, and 0.4.
    "converted": (0.0002, 0.001, 0.55),  # 0.00047 to 0.00057, and 0.71.
}


def optimized(folder, output, options=None, prompts=PROMPTS, **limits):
    target = QuantTarget(**{"answer_tokens": 12} | limits)
    return optimize(Model(locate(folder)), prompts, output, target, options=options)


def logits(backend):
    return backend.head(backend.forward([Span.causal(PROMPTS[0], [], 0)]).hidden)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def int4(llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("int4") / "out"
    return output, optimized(llama, output)


@pytest.mark.parametrize("precision", ["int4", "int8", "fp8"])
def test_one_folder_computes_the_same_on_every_back_end(llama, tmp_path, precision):
    optimized(llama, folder := tmp_path / "out", precision=precision)
    model = Model(locate(folder))
    weights = {
        name: model.packed(name, precision) or model.read(name) for name in model.canonical_names
    }
    name = "layers.1.down.weight"  # Gets a residual so large that no back end could skip it.
    residual = {"down": torch.ones(1, 96).bfloat16(), "up": torch.ones(64, 1).bfloat16() / 4}
    before = logits(Engine.load(folder, backend="torch").loop.backend)
    weights["layers.2.qkv.weight"] = model.read("layers.2.qkv.weight").bfloat16()
    save_weights(folder, weights | {name: Packed(**weights[name].tensors | residual)})

    backend = Engine.load(folder, backend="torch", self_check=True).loop.backend
    expected = logits(backend)
    assert error(before, oracle(llama)(torch.tensor(PROMPTS[:1])).logits[0]) < 0.4
    assert error(before, expected) > 0.1
    assert (
        sum(backend._weights[name].nbytes for name in model.canonical_names) < 1.3 * model.count()
    )
    export(Model(locate(folder)), precision, tmp_path, fused_attention=True, dtype=torch.float32)
    assert error(logits(OnnxRuntimeBackend(model, 2, 16, tmp_path, 1)), expected) < 0.05
    if precision == "fp8":
        with pytest.raises(MercuryError, match="needs a GPU of sm89 or later"):
            Engine.load(folder)
    else:
        engine = Engine.load(folder)
        assert engine.backend == ("native" if usable_sets() else "onnxruntime")
        assert error(logits(engine.loop.backend), expected) < 0.05


def test_the_report_gives_the_real_size_and_the_measured_loss(int4):
    folder, report = int4
    stored = (folder / "quantised.safetensors").read_bytes()
    assert report["bytes"] == len(stored) - 8 - int.from_bytes(stored[:8], "little")
    assert 4.5 < report["bits_per_weight"] < 6
    assert report["layers"]["head"]["precision"] == "int8"
    assert 0.3 < report["kl_divergence"] / report["estimated_divergence"] < 4


def test_size_and_loss_budgets_are_met(llama, int4, tmp_path):
    limit = int(1.4 * int4[1]["bytes"])
    sized = optimized(llama, tmp_path / "a", max_bytes=limit)
    assert 0.9 * limit < sized["bytes"] <= limit
    assert sized["kl_divergence"] < int4[1]["kl_divergence"]
    faithful = optimized(llama, tmp_path / "b", max_rise=0.005)
    assert faithful["perplexity_ratio"] <= 1.005
    assert sized["bytes"] < faithful["bytes"] < faithful["bf16_bytes"]
    assert Engine.load(tmp_path / "b").precision == "mixed"


@pytest.mark.parametrize("family", FIDELITY)
def test_every_method_is_calibrated_and_served(request, tmp_path, family):
    folder = (
        request.getfixturevalue(family) if family in ("gemma", "converted") else GOLDENS / family
    )
    folder, options = folder[0] if family == "gemma" else folder, {}
    if family == "llada2_moe":
        options = {"mask_token_id": MASK, "token_editing": False}
    report = optimized(folder, tmp_path / "out", options, PROMPTS[: 4 if family == "gemma" else 16])
    assert "int4" in {layer["precision"] for layer in report["layers"].values()}
    min_divergence, max_divergence, min_agreement = FIDELITY[family]
    assert min_divergence < report["kl_divergence"] < max_divergence
    assert report["top_token_agreement"] > min_agreement
    engine = Engine.load(
        shutil.move(tmp_path / "out", tmp_path / "moved"), self_check=True, **options
    )
    assert engine.method == Engine.load(folder, backend="torch", **options).method
    (result,) = engine.generate(
        PROMPTS[:1], Sampling(max_new_tokens=4, ignore_eos=True, quality="instant")
    )
    assert len(result.token_ids) == 4


@pytest.mark.parametrize(("family", "method"), [("dream", "masked"), ("sdar", "block")])
def test_a_diffusion_model_is_scored_on_partly_masked_answers(family, method):
    config, answer = read_config(GOLDENS / family), list(range(10, 50))
    samples = [sample_of(config, method, MASK, PROMPTS[0], answer, seed) for seed in range(8)]
    assert len({len(sample.rows) for sample in samples}) > 4
    for span, rows, targets in samples:
        hidden = [at for at, token in enumerate(span.tokens) if token == MASK]
        assert hidden == [row + config.decoding.shifted for row in rows]
        assert targets == [answer[at - 12] for at in hidden]
    engine = Engine.load(GOLDENS / family, backend="torch")
    served = torch.cat(list(fidelity.served_logits(engine, samples)))
    assert error(served, torch.cat(list(fidelity.exact_logits(engine.model, samples, CPU)))) < 1e-4


def test_an_interrupted_run_leaves_nothing_that_loads(llama, tmp_path):
    def interrupt(folder, report):
        with pytest.raises(MercuryError, match="missing"):  # A kill would leave this folder.
            Engine.load(folder)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        optimize(
            Model(locate(llama)),
            PROMPTS[:2],
            tmp_path / "out",
            QuantTarget(answer_tokens=2),
            finish=interrupt,
        )
    assert [path for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


def test_what_cannot_be_done_is_refused(llama, int4, tmp_path):
    folder = shutil.copytree(int4[0], tmp_path / "copy")
    for action, cause in [
        (lambda: optimized(llama, tmp_path / "a", max_bytes=1000), "is impossible"),
        (lambda: optimized(llama, folder), "is not empty"),
        (lambda: optimized(folder, tmp_path / "a"), "not yet quantised"),
        (lambda: Engine.load(llama, precision="int4"), "needs calibration"),
        (lambda: Engine.load(folder, precision="fp32"), "already int4"),
        (lambda: Engine.load(folder, tensor_parallel_size=2), "needs bf16 or fp32"),
    ]:
        with pytest.raises(MercuryError, match=cause):
            action()
    edit_json(folder / "quantisation.json", format_version=2)
    with pytest.raises(MercuryError, match="format version 2"):
        Engine.load(folder)


def test_a_folder_of_format_version_1_still_opens():
    engine = Engine.load(STORED, backend="torch")
    (result,) = engine.generate([[1, 2, 3]], Sampling(max_new_tokens=8, temperature=0))
    assert result.token_ids == [15, 29, 18, 29, 15, 30, 10, 22]


@pytest.mark.parametrize("precision", ["int4", "fp8"])
def test_separate_calibrations_continue_each_others_requests(llama, adapters, tmp_path, precision):
    def loop_of(name, prompts, precision=precision, merged=None):
        target = QuantTarget(answer_tokens=4, precision=precision)
        optimize(Model(locate(llama, merged=merged)), prompts, tmp_path / name, target)
        return Engine.load(tmp_path / name, backend="torch").loop

    def resumed(loop, record):
        loop.add(replace(request, resume=record))
        return loop.step()[0].error is None

    request = EngineRequest("a", PROMPTS[0], Sampling(max_new_tokens=8, ignore_eos=True))
    first, second = loop_of("first", PROMPTS[:4]), loop_of("second", PROMPTS[4:8])
    assert len({Model(locate(tmp_path / name)).fingerprint for name in ("first", "second")}) == 2
    first.add(request)
    first.step()
    record = first.abort("a")
    assert resumed(second, record)

    merged = [loop_of(f"qv{n}", PROMPTS[n : n + 4], merged=adapters[0] / "qv") for n in (0, 4)]
    assert merged[0].fingerprint == merged[1].fingerprint
    for other in (merged[0], loop_of("int8", PROMPTS[:4], "int8")):
        with pytest.raises(RequestError, match="model"):
            resumed(other, record)
