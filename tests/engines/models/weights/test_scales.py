"""Every scale of a quantised checkpoint reaches its own weights, or the checkpoint is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.convert.denoiser.job import Recipe, convert
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from tests.support.checkpoints import (
    edit_json,
    greedy_answer,
    oracle,
    random_prompts,
    write_checkpoint,
)

DOWN = "model.layers.0.mlp.down_proj"
FP8 = torch.float8_e4m3fn


def change(folder, tensors):
    path = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in (load_file(path) | tensors).items()}, path)


def declare(folder, where, algorithm="FP8"):
    fields = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    if where == "config.json":
        edit_json(folder / where, quantization_config={"quant_method": "modelopt", **fields})
    else:
        stored = {"producer": {"name": "modelopt"}, "quantization": fields}
        (folder / where).write_text(json.dumps(stored))


@pytest.fixture
def modelopt(llama_copy):
    """Returns a checkpoint in ModelOpt's layout, not yet declared, and transformers' model of its weights."""
    model, stored = oracle(llama_copy), {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scale = weight.abs().max() / 448
            stored[name] = (weight / scale).to(FP8)
            stored[f"{name}_scale"] = scale
            stored[name.replace("weight", "input_scale")] = torch.tensor(0.01)
            weight.copy_(stored[name].float() * scale)
    change(llama_copy, stored | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.02)})
    return llama_copy, model


@pytest.mark.parametrize("where", ["hf_quant_config.json", "config.json"])
@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"precision": "fp32"}], ids=str)
def test_modelopts_fp8_gives_the_answer_of_the_weights_that_it_stands_for(modelopt, where, options):
    (folder, model), prompt = modelopt, [*b"Question"]
    declare(folder, where)
    engine = Engine.load(folder, **options)
    (result,) = engine.generate([prompt], Sampling(max_new_tokens=6, temperature=0))
    assert result.token_ids == greedy_answer(model, prompt, 6)
    assert engine.precision == options.get("precision", "fp8")


@pytest.mark.parametrize("where", ["hf_quant_config.json", "config.json"])
@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_AWQ", "FP8_PB_WO"])
def test_modelopts_other_algorithms_are_refused_by_name(llama_copy, where, algorithm):
    declare(llama_copy, where, algorithm)
    with pytest.raises(MercuryError, match=f"{where}: ModelOpt's quant_algo '{algorithm}' is not"):
        Engine.load(llama_copy)


def test_scales_for_only_the_kv_cache_leave_the_weights_plain(llama, llama_copy):
    declare(llama_copy, "hf_quant_config.json", None)
    change(llama_copy, {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.02)})
    assert Model(locate(llama_copy)).fingerprint == Model(locate(llama)).fingerprint


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2, torch.int8, torch.uint8, torch.int32])
@pytest.mark.parametrize("is_declared", [False, True])
def test_levels_without_a_scale_are_refused(llama_copy, dtype, is_declared):
    change(llama_copy, {f"{DOWN}.weight": torch.ones(64, 96).to(dtype)})
    if is_declared:
        declare(llama_copy, "config.json")
    with pytest.raises(MercuryError, match=f"{DOWN}.weight is stored as .* does not declare"):
        Engine.load(llama_copy)


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "scales", "pre_quant_scale"])
def test_a_scale_of_a_plain_checkpoint_is_refused(llama_copy, name):
    change(llama_copy, {f"{DOWN}.{name}": torch.tensor(0.5)})
    with pytest.raises(MercuryError, match=f"{DOWN}.{name} would not be applied"):
        Engine.load(llama_copy)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("weight_scale_2", torch.tensor(0.5), "weight_scale_2 would not be applied"),
        ("weight_scale", torch.ones(64, 3, dtype=torch.uint8), "F8_E4M3 with scales in U8"),
        ("weight", torch.ones(64, 96), "F32 with scales in F32"),
        ("weight_scale", torch.ones(1, 4), "4 scales for 96 weights, and the config does not say"),
    ],
)
def test_a_quantised_weight_in_an_unknown_form_is_refused(modelopt, name, tensor, cause):
    folder, _ = modelopt
    declare(folder, "config.json")
    change(folder, {f"{DOWN}.{name}": tensor})
    with pytest.raises(MercuryError, match=cause):
        Engine.load(folder)


def compressed(**weights):
    group = {"weights": weights, "format": "naive-quantized"}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}}


@pytest.mark.parametrize(
    ("declared", "rows"),
    [
        ({"quant_method": "fp8", "weight_block_size": [48, 128]}, 48),
        (compressed(type="float", num_bits=8, block_structure=[48, 128]), 48),
        (compressed(type="float", num_bits=8, group_size=128), 1),
    ],
)
def test_a_last_block_that_is_narrower_does_not_narrow_the_others(tmp_path, declared, rows):
    folder = write_checkpoint(tmp_path, "llama", num_hidden_layers=1, intermediate_size=960)
    scales = 1 + torch.rand(-(-64 // rows), 8)
    change(folder, {f"{DOWN}.weight": torch.ones(64, 960).to(FP8), f"{DOWN}.weight_scale": scales})
    edit_json(folder / "config.json", quantization_config=declared)
    expected = scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)[:64, :960]
    model = Model(locate(folder))
    assert torch.equal(model.read("layers.0.down.weight"), expected)
    assert model.build_name != model.fingerprint  # 0.2.0 built it wrongly under that name.


def test_int4_whose_last_group_is_narrower_is_not_packed_in_even_groups(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", num_hidden_layers=1, intermediate_size=192)
    ones = torch.full((64, 96), 0x99, dtype=torch.uint8).view(torch.int32)
    scales = torch.tensor([[1.0, 2.0]]).expand(64, -1)
    change(folder, {f"{DOWN}.weight_packed": ones, f"{DOWN}.weight_scale": scales.contiguous()})
    declared = compressed(type="int", num_bits=4, group_size=128)
    edit_json(folder / "config.json", quantization_config=declared)
    model = Model(locate(folder))
    assert model.packed("layers.0.down.weight", "int4") is None
    assert model.read("layers.0.down.weight")[0].tolist() == [1] * 128 + [2] * 64


def test_a_quantised_checkpoint_is_converted_with_its_scales(modelopt, tmp_path):
    (folder, model), prompt = modelopt, [*b"Question"]
    declare(folder, "hf_quant_config.json")
    recipe = Recipe(steps=1, block_size=2, answer_tokens=8, epochs=1)
    convert(folder, random_prompts([6] * 4), tmp_path / "converted", recipe)
    engine = Engine.load(tmp_path / "converted", backend="torch")
    (result,) = engine.generate([prompt], Sampling(max_new_tokens=6, temperature=0))
    assert (engine.method, result.token_ids) == ("verify", greedy_answer(model, prompt, 6))
