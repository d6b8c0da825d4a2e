import os
import random
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from tests.support.pretend_gpu import pretend_gpu
from tests.support.scripted import scripted_loop
from tests.support.servers import scripted_server
from tests.support.stores import postgres, store  # noqa: F401
from tests.support.tiny_models import (  # noqa: F401
    adapters,
    converted,
    diffusion,
    gemma,
    llama,
    llama_copy,
    stranger,
)

# Read when Triton is first imported, which none of the above does.
os.environ["TRITON_INTERPRET"] = "1"
# `make test-gpu` is for the real device, and does not load this file.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", deadline=None, database=None, max_examples=5000)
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


@pytest.fixture(autouse=True)
def same_luck(request, monkeypatch):
    """What a test leaves to chance falls the same way in every run, whichever tests ran before it."""
    chance = random.Random(request.node.name)
    seeds = SimpleNamespace(randbits=chance.getrandbits)
    monkeypatch.setattr("mercury_engines.state.sequence.secrets", seeds)
    torch.manual_seed(chance.getrandbits(32))


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve_script(llama, servers):  # noqa: F811
    """Starts a server whose model says `script`; returns its endpoint and its step loop."""

    def start(script, loop_options=None, **options):
        loop = scripted_loop(script, **loop_options or {})
        return servers.enter_context(scripted_server(llama, loop, **options)), loop

    return start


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
