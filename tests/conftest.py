import os
import shutil
from contextlib import ExitStack

import pytest
import torch
from hypothesis import settings

from mercury_engines.convert.job import Recipe, convert
from tests.support.checkpoints import random_prompts, write_adapter, write_checkpoint
from tests.support.gemma import write_gemma
from tests.support.pretend_gpu import pretend_gpu
from tests.support.scripted import scripted_loop
from tests.support.servers import scripted_server

os.environ["TRITON_INTERPRET"] = (
    "1"  # Read when Triton is first imported, which none of the above does.
)
os.environ["CUDA_VISIBLE_DEVICES"] = (
    ""  # `make test-gpu` is for the real device, and does not load this file.
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MERCURY_")]:
            patch.delenv(name)
        patch.setenv("MERCURY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, and on a busy machine their spinning costs minutes."""
    torch.set_num_threads(1)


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
def adapters(llama, tmp_path_factory):
    """A folder with two adapters for `llama`, and peft's model of each."""
    folder = tmp_path_factory.mktemp("adapters")
    uneven = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"down_proj": 3}, "use_rslora": True}
    return folder, {
        "all": write_adapter(llama, folder / "all", target_modules="all-linear", **uneven),
        "qv": write_adapter(llama, folder / "qv", seed=1, target_modules=["q_proj", "v_proj"]),
    }


@pytest.fixture
def serve_script(llama):
    """Starts a server whose model says `script`; returns its endpoint and its step loop."""
    with ExitStack() as servers:

        def start(script, loop_options=None, **options):
            loop = scripted_loop(script, **loop_options or {})
            return servers.enter_context(scripted_server(llama, loop, **options)), loop

        yield start


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """A folder, and transformers' model of the same weights."""
    folder = tmp_path_factory.mktemp("gemma")
    return folder, write_gemma(folder)


@pytest.fixture
def gpu(monkeypatch):
    """The CPU, posing as one GPU with streams and graphs. Triton runs in its interpreter.

    Name other fixtures as arguments: one that is first made under this would be interpreted too.
    """
    return pretend_gpu(monkeypatch)


def pytest_collection_modifyitems(items):
    """Files that start Ray go first: they mostly wait, and the other worker runs the rest meanwhile."""
    with_ray = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in with_ray)
