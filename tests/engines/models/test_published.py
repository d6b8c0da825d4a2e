"""Loads the published families, including the settings that their files omit and the configs to refuse."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.base import Span
from mercury_engines.backends.torch.ops import TorchOps
from mercury_engines.models.denoiser import DenoiserConfig, denoiser_shapes
from mercury_engines.models.model import Model, save_denoiser
from mercury_engines.models.sources.source import Conversion, locate, write_manifest
from tests.support.checkpoints import edit_json, oracle, random_prompts, write_checkpoint
from tests.support.goldens import (
    BACKENDS,
    FAMILIES,
    GOLDENS,
    MASK,
    cases_of,
    load_golden,
    median_error,
)


def copy_of(family, tmp_path, name="model", **changes):
    folder = shutil.copytree(GOLDENS / family, tmp_path / name)
    edit_json(folder / "config.json", **changes)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_its_own_method(family):
    is_masked = family in ("llada", "llada_moe", "dream", "a2d_qwen3_mdlm")
    assert load_golden(family).method == ("masked" if is_masked else "block")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("normalised", [False, True])
def test_sdars_moe_is_transformers_qwen3_moe(tmp_path, backend, normalised):
    experts = {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": normalised,
    }
    folder = write_checkpoint(tmp_path, "qwen3_moe", head_dim=16, **experts)
    (prompt,) = random_prompts([20])
    expected = oracle(folder)(torch.tensor([prompt])).logits[0]
    edit_json(folder / "config.json", architectures=["SDARMoeForCausalLM"], mask_token_id=MASK)
    runner = Engine.load(folder, backend=backend, precision="fp32").loop.backend
    found = runner.head(runner.forward([Span.causal(prompt, [], 0)]).hidden)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_that_are_not_chosen_are_not_computed(tmp_path, backend, monkeypatch):
    span, chosen, route = Span.causal([5], [], 0), [], TorchOps.route
    monkeypatch.setattr(TorchOps, "route", lambda *args: chosen.append(route(*args)) or chosen[-1])
    expected = load_golden("llada2_moe").loop.backend.forward([span]).hidden

    folder = copy_of("llada2_moe", tmp_path)
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    for layer, (experts, _) in enumerate(chosen, 1):
        for unused in set(range(16)) - set(experts[0].tolist()):
            tensors[f"model.layers.{layer}.mlp.experts.{unused}.down_proj.weight"].fill_(torch.nan)
    save_file(tensors, folder / "model.safetensors")
    engine = Engine.load(
        folder, backend=backend, precision="fp32", mask_token_id=MASK, token_editing=False
    )
    torch.testing.assert_close(
        engine.loop.backend.forward([span]).hidden, expected, atol=1e-4, rtol=0
    )


def test_sharded_bf16_weights_load(tmp_path):
    folder = copy_of("llada2_moe", tmp_path)
    tensors = {
        name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    sharded, whole = Model(locate(folder)), Model(locate(GOLDENS / "llada2_moe"))
    assert all(
        torch.equal(sharded.read(name), whole.read(name).bfloat16()) for name in whole.shapes
    )


# Converted models store `base_fingerprint`, and builds and calibrations are keyed by `fingerprint`. The values
# below come from release 0.1.0. A change to one orphans users' files, so fix the code and not the value.
@pytest.mark.parametrize(
    ("family", "base_fingerprint", "fingerprint"),
    [
        ("sdar", "6567fc9c5d7f0af6d04587f9b1d4910a", "3e3b4531880e91d1949fa4a7046c4671"),
        ("llada2_moe", "820de49eaf4de26accf0caf0f10d8dd0", "704233b4e6dc5d4d7fe61f620b35dd55"),
    ],
    ids=["dense", "moe"],
)
def test_the_fingerprints_of_a_checkpoint_never_change(family, base_fingerprint, fingerprint):
    model = Model(locate(GOLDENS / family))
    assert (model.base_fingerprint, model.fingerprint) == (base_fingerprint, fingerprint)


def test_the_fingerprint_of_a_converted_model_never_changes(tmp_path):
    base = Model(locate(GOLDENS / "sdar"))
    config = DenoiserConfig(
        block_size=4, steps=2, cache_layers=(1,), mlp_size=8, vocab_size=16, window=32
    )
    # Constant weights, because trained ones differ between machines.
    shapes = denoiser_shapes(base.config, config)
    save_denoiser(tmp_path, {name: torch.ones(shapes[name]) for name in shapes}, torch.arange(16))
    write_manifest(Conversion(tmp_path, base.original, config), training={})
    assert Model(locate(tmp_path)).fingerprint == "7ca35fea1500edbd4c74f1e86907b2a4"


def test_the_mask_and_the_end_of_a_turn_are_found_in_the_tokenizer(tmp_path):
    folder = copy_of("a2d_qwen3_mdlm", tmp_path)
    added = {"240": {"content": "<|mask|>"}, "241": {"content": "<|im_end|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    limits = Engine.load(folder, backend="torch", method="masked").loop.limits
    assert (limits.mask_token_id, limits.stop_token_ids) == (240, {241, 251})


@pytest.mark.parametrize(
    ("family", "changes", "options", "cause"),
    [
        ("llada2_moe", {}, {"mask_token_id": MASK}, "is LLaDA2.0 or LLaDA2.1; set token_editing"),
        ("llada2_moe", {}, {"token_editing": False}, "names the mask token; set mask_token_id"),
        ("llada", {}, {"mask_token_id": 256}, "from 0 to 255"),
        ("llada2_moe", {"expert_capacity": 48}, {}, "expert_capacity must be from"),
        ("llada", {"alibi": True}, {}, "alibi True is not supported"),
        ("llada", {"activation_type": "gelu"}, {}, "'gelu' is not supported"),
        ("llada", {"architectures": ["T5"]}, {}, "'T5' is not supported; use one of"),
        ("llada_moe", {"moe_layer_freq": [0, 1]}, {}, "dense layers is not supported"),
        ("sdar", {}, {"token_editing": True}, "only for LLaDA2"),
        ("llada2_moe", {"moe_intermediate_size": 8}, {}, "experts.gate_proj.weight .* is shaped"),
        ("llada", {}, {"method": "block"}, "'block' is not available for this model; use masked"),
        ("sdar", {}, {"method": "verify"}, "use block"),
        ("a2d_qwen3_bd3lm", {}, {}, "set method to masked for MDLM or block for BD3LM"),
    ],
)
def test_a_load_that_cannot_work_gives_the_cause_and_the_fix(
    tmp_path, family, changes, options, cause
):
    with pytest.raises(MercuryError, match=cause):
        Engine.load(copy_of(family, tmp_path, **changes), backend="torch", **options)


def test_pickled_weights_are_not_loaded(tmp_path):
    folder = copy_of("sdar", tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(MercuryError, match=r"pickled weights .* convert them to safetensors"):
        Engine.load(folder)


def test_the_setting_or_the_hub_id_turns_editing_on_and_a_folders_name_does_not(tmp_path):
    (case,) = [
        case for case in cases_of("llada2_moe")["generate"] if case["name"] == "token_editing"
    ]
    sampling = Sampling(**case["sampler"] | {"editing_threshold": None, "quality": "high"})

    def answer(name, **options):
        folder = copy_of("llada2_moe", tmp_path, name)
        engine = Engine.load(folder, backend="torch", mask_token_id=MASK, **options)
        return engine.generate([case["prompt_ids"]], sampling)[0].token_ids

    hub = "models--inclusionAI--LLaDA2.{}-mini/snapshots/{}".format
    assert answer("model", token_editing=True) == answer(hub(1, "a")) == case["output_ids"]
    plain = answer(hub(1, "b"), token_editing=False)
    assert plain == answer(hub(0, "a")) != case["output_ids"]
    with pytest.raises(MercuryError, match="set token_editing"):
        answer("LLaDA2.1-mini")


def test_the_hub_id_tells_mdlm_from_bd3lm_and_a_folders_name_does_not(tmp_path):
    published = copy_of("a2d_qwen3_mdlm", tmp_path, "models--x--Qwen3-bd3lm-v0.1/snapshots/a")
    assert Engine.load(published, backend="torch", mask_token_id=MASK).method == "block"
    with pytest.raises(MercuryError, match="set method to"):
        Engine.load(GOLDENS / "a2d_qwen3_mdlm")


@pytest.mark.parametrize("family", ["llada_moe", "llada22_moe"])
def test_factor_credit_and_indel_decoding_take_as_many_steps_as_their_references(family):
    engine = load_golden(family)
    for case in cases_of(family)["generate"]:
        if "dInfer" in case["reference"] or "InDel" in case["reference"]:
            (result,) = engine.generate([case["prompt_ids"]], Sampling(**case["sampler"]))
            assert result.steps == case["denoise_passes"], case["name"]


@pytest.mark.parametrize("backend", [*BACKENDS, "native"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mistral", {"sliding_window": 20}),
        ("mistral", {"sliding_window": None}),
        ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_mistral_and_qwen3_moe_are_transformers(tmp_path, backend, family, sizes):
    folder, (prompt,) = (
        write_checkpoint(tmp_path, family, head_dim=16, **sizes),
        random_prompts([110]),
    )
    expected = oracle(folder)(torch.tensor([prompt])).logits[0, 90:]
    precision = "int8" if backend == "native" else "fp32"
    runner, pages = (
        Engine.load(folder, backend=backend, precision=precision).loop.backend,
        range(1, 8),
    )
    runner.kv_cache.commit(runner.forward([Span.causal(prompt[:90], pages, 0)]).kv, range(16, 106))
    found = runner.head(runner.forward([Span.causal(prompt[90:], pages, 90)]).hidden)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.1 if backend == "native" else errors.max() < 1e-4


def test_the_native_kernels_route_by_block():
    assert (
        median_error(load_golden("llada22_moe", "native", precision="int8"), "llada22_moe") < 0.06
    )


def test_a_block_that_is_routed_as_one_is_never_half_cached(tmp_path):
    folder, (prompt,) = copy_of("llada22_moe", tmp_path, block_size=32), random_prompts([70])
    prompt, sampling = (
        [t % 240 for t in prompt],
        Sampling(temperature=0, max_new_tokens=8, quality="high"),
    )
    engine = Engine.load(folder, backend="torch", self_check=True)
    (first,) = engine.generate([prompt], sampling)
    allocator = engine.loop.scheduler.allocator
    while len(allocator._idle) > 3:
        allocator._free.append(allocator._evict())
    (second,) = engine.generate([prompt], sampling)
    assert (second.cached_tokens, second.token_ids) == (32, first.token_ids)
    with pytest.raises(MercuryError, match="block_size must be 32"):
        engine.generate([prompt], Sampling(block_size=8))


@pytest.mark.parametrize("quality", ["high", "low", "instant"])
def test_no_edit_token_is_ever_output_and_logprobs_move_with_their_tokens(quality):
    engine, prompts = (
        load_golden("llada22_moe"),
        [[t % 240 for t in p] for p in random_prompts(range(3, 9))],
    )
    sampling = Sampling(seed=1, max_new_tokens=16, ignore_eos=True, quality=quality, logprobs=256)
    for result in engine.generate(prompts, sampling):
        assert not {MASK, 252, 253} & set(result.token_ids)
        assert [dict(p.top)[t] for t, p in zip(result.token_ids, result.logprobs, strict=True)] == [
            p.value for p in result.logprobs
        ]
        assert quality != "instant" or result.steps <= 6


@pytest.mark.parametrize("family", ["sdar", "llada2_moe", "dream"])
def test_dummy_weights_need_only_a_config_and_are_the_same_on_every_back_end(tmp_path, family):
    shutil.copy(GOLDENS / family / "config.json", tmp_path)
    options = {"load_format": "dummy", "precision": "fp32", "mask_token_id": MASK}
    runners = [
        Engine.load(tmp_path, backend=backend, **options).loop.backend for backend in BACKENDS
    ]
    first, second = (
        runner.head(runner.forward([Span.causal([1, 2, 3], [], 0)]).hidden) for runner in runners
    )
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    assert 0.5 < first.std() < 2
