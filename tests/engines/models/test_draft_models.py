"""A draft model writes the answer at `instant`, so it is held to what the served model is."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mercury_engines import Engine, MercuryError
from tests.support.checkpoints import edit_json


def swap_special_tokens(folder):
    first, second, *rest = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    swapped = [first | {"id": second["id"]}, second | {"id": first["id"]}, *rest]
    edit_json(folder / "tokenizer.json", added_tokens=swapped)


def add_token(folder):
    (folder / "added_tokens.json").write_text('{"<think>": 1000}')


def end_with_another_token(folder):
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=7)


def name_another_end_token(folder):
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "a"})


def remove_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (swap_special_tokens, "their vocabularies differ"),
        (add_token, "first in the token '<think>'"),
        (end_with_another_token, "end an answer with different tokens"),
        (name_another_end_token, "its eos_token is 'a'"),
        (remove_tokenizer, "no tokenizer to compare"),
    ],
)
def test_one_whose_tokens_mean_something_else_is_refused(llama, llama_copy, change, cause):
    change(llama_copy)
    with pytest.raises(MercuryError, match=cause):
        Engine.load(llama, draft_model=llama_copy, backend="torch")


def test_it_gets_the_self_check(llama, llama_copy):
    weights = load_file(llama_copy / "model.safetensors")
    weights["model.norm.weight"] = torch.full_like(weights["model.norm.weight"], torch.nan)
    save_file(weights, llama_copy / "model.safetensors")
    with pytest.raises(MercuryError, match=r"the draft model copy: .*its weights are damaged"):
        Engine.load(llama, draft_model=llama_copy, backend="torch", self_check=True)
