"""Builds for the CPU back ends are made once, appear atomically, and are made again if damaged."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

from mercury_engines import Engine, MercuryError
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import loader_of
from mercury_engines.backends.native.library import usable_sets
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.options import EngineOptions
from mercury_engines.progress import silent


@pytest.fixture
def model(llama):
    return Model(locate(llama))


@pytest.fixture(params=["onnxruntime", "native"])
def build(request, model):
    def run(cache_dir, progress=silent):
        loader, options = loader_of(request.param), EngineOptions(cache_dir=cache_dir)
        choice = BackendChoice(request.param, "int8", "it is tested")
        folder = loader.build(model, choice, options, progress)
        assert loader.is_built(model, choice, options)
        return folder

    return run


def test_replicas_that_start_together_build_once(build, tmp_path):
    finished = []

    def progress(task, done, total):
        finished.append(done == total)

    threads = [threading.Thread(target=build, args=(tmp_path, progress)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(finished) == 1


def test_an_interrupted_build_leaves_nothing_that_looks_finished(build, tmp_path):
    def interrupt(task, done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, interrupt)
    assert not list(tmp_path.rglob("*.bin"))


def test_a_damaged_build_is_made_again(build, tmp_path, caplog):
    for file in sorted(build(tmp_path).glob("*.bin")):
        whole = file.read_bytes()
        file.write_bytes(bytes(len(whole) // 2) + whole[len(whole) // 2 :])
        caplog.clear()
        build(tmp_path)
        assert (file.read_bytes() == whole, "made again" in caplog.text) == (True, True)


def test_a_truncated_kernel_library_is_made_again(llama, tmp_path):
    if not usable_sets():
        pytest.skip("the processor lacks AVX2")
    code = "import sys, mercury_engines as m; print(m.Engine.load(sys.argv[1]).backend)"
    Engine.load(llama, cache_dir=tmp_path / "first")
    (library,) = shutil.copytree(tmp_path / "first" / "native", tmp_path / "native").glob("*.so")
    library.write_bytes(library.read_bytes()[:9000])
    done = subprocess.run(
        [sys.executable, "-c", code, llama],
        env=os.environ | {"MERCURY_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.stdout, "made again" in done.stderr) == ("native\n", True)


def test_a_cache_folder_may_be_a_string(llama, tmp_path):
    Engine.load(llama, cache_dir=str(tmp_path))
    assert list(tmp_path.rglob("weights.bin"))


def test_an_unwritable_cache_says_which_variable_to_set(build, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MercuryError, match=r"cannot write to .*MERCURY_CACHE_DIR"):
        build(tmp_path / "file" / "cache")
