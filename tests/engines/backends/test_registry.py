"""A new back end is a folder and one row of the registry."""

import json
import subprocess
import sys

import pytest

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.registry import BACKENDS, BackendSpec

TOY = BackendSpec("tests.support.toy_backend.loader:ToyLoader", ("fp32",), ("cpu",))


def test_the_engine_runs_a_new_back_end_and_refuses_what_it_cannot_do(llama, monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", TOY)
    greedy = Sampling(max_new_tokens=8, temperature=0)
    toy = Engine.load(llama, backend="toy", self_check=True)
    assert (toy.backend, toy.precision) == ("toy", "fp32")
    assert toy.generate([[5, 6]], greedy) == Engine.load(llama, backend="torch").generate(
        [[5, 6]], greedy
    )
    with pytest.raises(MercuryError, match="toy cannot run precision 'int8'"):
        Engine.load(llama, backend="toy", precision="int8")
    with pytest.raises(MercuryError, match="back end toy, because it cannot mix adapters"):
        Engine.load(llama, backend="toy", adapter_dir=llama)


@pytest.mark.parametrize("command", ["doctor", "build"])
def test_the_commands_and_settings_accept_a_new_back_end(llama, command):
    program = (
        f"from mercury_engines.backends.registry import *; BACKENDS['toy'] = {TOY!r};"
        "from mercury_serve.cli.main import main; main()"
    )
    arguments = [command, llama, "--backend", "toy", "--json"]
    printed = subprocess.check_output([sys.executable, "-c", program, *arguments])
    assert json.loads(printed)["backend"] == "toy"
