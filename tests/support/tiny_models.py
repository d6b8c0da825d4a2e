"""Fixtures of tiny models. They need no Ray, pydantic or download, so the GPU tests share them."""

import shutil

import pytest
import torch

from mercury_engines.convert.denoiser.job import Recipe, convert
from tests.support.checkpoints import VOCAB_SIZE, random_prompts, write_adapter, write_checkpoint
from tests.support.counting import COUNTING, counting_job
from tests.support.gemma import write_gemma


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), "llama", tie_word_embeddings=True)


@pytest.fixture
def llama_copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A tiny Qwen3 with a really trained denoiser, whose drafts are sometimes right and often wrong."""
    torch.set_num_threads(1)  # It is made before `one_thread` applies.
    base = write_checkpoint(
        tmp_path_factory.mktemp("qwen3"),
        "qwen3",
        head_dim=32,
        initializer_range=0.05,
        max_position_embeddings=8192,
    )
    output = tmp_path_factory.mktemp("converted") / "model"
    recipe = Recipe(steps=1, block_size=3, answer_tokens=24, epochs=3)
    convert(base, random_prompts([6] * 120, seed=99), output, recipe, precision="fp32")
    return output


@pytest.fixture(scope="session")
def diffusion(llama, tmp_path_factory):
    """`llama`, really trained into a block diffusion decoder that counts on from its prompt's last token."""
    torch.set_num_threads(1)
    output = tmp_path_factory.mktemp("diffusion") / "model"
    counting_job(llama, output, epochs=9).run("counting", lambda teacher: COUNTING)
    return output


@pytest.fixture(scope="session")
def adapters(llama, tmp_path_factory):
    """A folder with two adapters for `llama`, and peft's model of each."""
    folder = tmp_path_factory.mktemp("adapters")
    uneven = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"down_proj": 3}, "use_rslora": True}
    return folder, {
        "all": write_adapter(llama, folder / "all", target_modules="all-linear", **uneven),
        "qv": write_adapter(llama, folder / "qv", seed=1, target_modules=["q_proj", "v_proj"]),
    }


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """A folder, and transformers' model of the same weights."""
    folder = tmp_path_factory.mktemp("gemma")
    return folder, write_gemma(folder)


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    """A model unrelated to `llama`, with a shorter context and a more padded vocabulary."""
    sizes = {"vocab_size": VOCAB_SIZE + 8, "max_position_embeddings": 64}
    return write_checkpoint(tmp_path_factory.mktemp("stranger"), "qwen3", seed=5, **sizes)
