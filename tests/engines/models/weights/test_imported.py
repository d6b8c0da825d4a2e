"""Checkpoints that AutoAWQ, GPTQModel and compressed-tensors packed, against their own unpacking."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError
from mercury_engines.backends import memory
from mercury_engines.backends.base import Span
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.goldens import GOLDENS

FOLDER = GOLDENS / "quantised"
EXPECTED = load_file(FOLDER / "logits.safetensors")
MULTIPLIED_OUT = {"gptq-act-order", "gptq-v2-int8", "ct-fp8-block"}


def logits(folder, **options):
    engine = Engine.load(folder, **options)
    runner = engine.loop.backend
    return engine, runner.head(runner.forward([Span.causal(range(3, 15), [], 0)]).hidden)


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("options", [{"backend": "torch"}, {"precision": "fp32"}], ids=str)
def test_the_weights_are_not_rounded_again(name, options):
    torch.testing.assert_close(
        logits(FOLDER / name, **options)[1], EXPECTED[name], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", EXPECTED)
def test_the_native_kernels_round_only_the_activations(name):
    engine, found = logits(FOLDER / name, self_check=True)
    assert engine.backend == "native"
    assert error(found, EXPECTED[name]) < 0.03


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows hold garbage.
@pytest.mark.parametrize("name", ["awq", "ct-w8a8", "ct-fp8"])
def test_the_triton_kernels_read_them(name, gpu, monkeypatch):
    # The interpreter cannot multiply in bf16.
    monkeypatch.setattr(memory, "activation_dtype", lambda precision, on_gpu: torch.float32)
    engine, found = logits(FOLDER / name, kernels="triton", kv_cache_tokens=64, self_check=False)
    assert engine.choice.kernels == "triton"
    assert error(found, EXPECTED[name]) < 1e-4


@pytest.mark.parametrize("name", EXPECTED)
def test_they_stay_small_in_memory_wherever_a_kernel_has_their_layout(name):
    model = Model(locate(FOLDER / name))
    precision, weight = model.source.imported.precision, "layers.0.down.weight"
    assert (model.packed(weight, precision) is None) == (name in MULTIPLIED_OUT)
    assert (model.nbytes(precision, 2, weight) < 2 * 64 * 128) == (name not in MULTIPLIED_OUT)


def test_experts_with_zero_points_stay_quantised(tmp_path):
    sizes = {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "head_dim": 16,
    }
    folder = write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1, **sizes)
    awq, tensors = (
        load_file(FOLDER / "awq/model.safetensors"),
        load_file(folder / "model.safetensors"),
    )
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if ".experts." not in name}
    for name in (name for name in awq if ".mlp." in name):
        for expert in range(3):
            tensors[name.replace(".mlp.", f".mlp.experts.{expert}.")] = awq[name].roll(expert, 1)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    assert Model(locate(folder)).packed("layers.0.experts.down.weight", "int4").up.dim() == 3
    expected = logits(folder, backend="torch", precision="fp32")[1]
    assert error(logits(folder, backend="torch")[1], expected) < 1e-5
    assert error(logits(folder, backend="native")[1], expected) < 0.03


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported; use the unquantised"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ version 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ bits 3"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "nvfp4-pack-quantized",
                "config_groups": {"a": {"weights": {"type": "float", "num_bits": 4}}},
            },
            "'nvfp4-pack-quantized' is not supported",
        ),
    ],
)
def test_another_format_is_refused_with_what_to_use(tmp_path, declared, cause):
    edit_json(
        shutil.copytree(FOLDER / "awq", tmp_path / "m") / "config.json",
        quantization_config=declared,
    )
    with pytest.raises(MercuryError, match=cause):
        Engine.load(tmp_path / "m")


def test_gguf_is_refused_with_what_to_use(tmp_path):
    (tmp_path / "model.gguf").touch()
    for given in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(MercuryError, match="GGUF files are not supported; use the safetensors"):
            Engine.load(given)


def test_nothing_rounds_them_a_second_time():
    with pytest.raises(MercuryError, match="already int4, and int8 would round them again"):
        Engine.load(FOLDER / "awq", precision="int8")
    with pytest.raises(MercuryError, match="does not hold weights that awq quantised"):
        Engine.load(FOLDER / "awq", backend="onnxruntime")
