"""Whatever is wrong with a model's files, the user gets one line that names it."""

import codecs
import shutil

import pytest
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError
from mercury_engines.models.config import read_config
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.models.tokens import read_stop_token_ids
from tests.support.checkpoints import EOS, edit_json, write_checkpoint


def load_error(model):
    with pytest.raises(MercuryError) as caught:
        Engine.load(model, backend="torch")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_cut_off_weights(llama_copy, kept):
    path = llama_copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is cut off" in load_error(llama_copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file(llama_copy, name):
    (llama_copy / name).unlink()
    assert name in load_error(llama_copy)


def test_a_missing_shard(tmp_path):
    shard = sorted(write_checkpoint(tmp_path, "llama", max_shard_size="100KB").glob("model-*"))[1]
    shard.unlink()
    assert f"{shard} is missing" in load_error(tmp_path)


def test_a_missing_tensor(llama_copy):
    tensors = load_file(llama_copy / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, llama_copy / "other")
    (llama_copy / "other").replace(llama_copy / "model.safetensors")
    assert "lacks the tensor model.layers.1.mlp.up_proj.weight" in load_error(llama_copy)


def test_a_missing_folder(tmp_path):
    assert "does not exist" in load_error(str(tmp_path / "absent"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel' is not supported"),
        ({"intermediate_size": 128}, "config.json implies (256, 64)"),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quant_method"),
        (
            {"rope_parameters": {"rope_type": "longrope", "factor": 2}},
            "'longrope' is not supported",
        ),
    ],
)
def test_a_config_that_cannot_be_served(llama_copy, change, cause):
    edit_json(llama_copy / "config.json", **change)
    assert cause in load_error(llama_copy)


def test_a_config_saved_on_windows_is_read(llama, llama_copy):
    path = llama_copy / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_config(llama_copy) == read_config(llama)


def test_stop_ids_come_from_both_config_files(llama_copy):
    edit_json(llama_copy / "generation_config.json", eos_token_id=[3, 4])
    assert read_stop_token_ids(llama_copy, read_config(llama_copy)) == {3, 4, EOS}


def test_the_fingerprint_follows_the_weights_and_not_their_files(tmp_path):
    def fingerprint(name, **options):
        return Model(locate(write_checkpoint(tmp_path / name, "llama", **options))).fingerprint

    whole = fingerprint("whole")
    assert whole == fingerprint("sharded", max_shard_size="100KB")
    assert whole != fingerprint("other", seed=1)
    assert whole != fingerprint("same weights", rms_norm_eps=0.1)


def test_a_denoiser_refuses_another_base(converted, tmp_path):
    moved = shutil.copytree(converted, tmp_path / "moved")
    assert Engine.load(moved, backend="torch").method == "verify"
    write_checkpoint(moved / "base", "qwen3", head_dim=32, seed=1)
    assert "trained for other weights" in load_error(moved)


def test_a_newer_format_asks_for_an_upgrade(converted, tmp_path):
    moved = shutil.copytree(converted, tmp_path / "moved")
    edit_json(moved / "mercury.json", format_version=2)
    assert "format version 2" in load_error(moved)
