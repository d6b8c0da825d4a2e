import os
import shutil
import subprocess
import sys
import threading

import pytest

from mercury_engines import Engine, MercuryError
from mercury_engines.backends import builds
from mercury_engines.backends.native.library import usable_sets
from mercury_engines.models.model import Model
from mercury_engines.models.source import locate
from mercury_engines.options import BackendChoice


@pytest.fixture
def model(llama):
    return Model(locate(llama))


@pytest.fixture(params=["onnxruntime", "native"])
def choice(request):
    return BackendChoice(request.param, "int8", "it is tested")


def test_replicas_that_start_together_build_once(model, choice, tmp_path):
    finished = []

    def progress(task, done, total):
        finished.append(done == total)

    threads = [
        threading.Thread(target=builds.build, args=(model, choice, tmp_path, progress))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(finished) == 1
    assert builds.is_built(builds.build_folder(model, choice, tmp_path))


def test_an_interrupted_build_leaves_nothing_that_looks_finished(model, choice, tmp_path):
    def interrupt(task, done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        builds.build(model, choice, tmp_path, interrupt)
    assert not list(tmp_path.rglob("*.bin"))


def test_a_damaged_build_is_made_again(model, choice, tmp_path, caplog):
    for file in sorted(builds.build(model, choice, tmp_path).glob("*.bin")):
        whole = file.read_bytes()
        file.write_bytes(bytes(len(whole) // 2) + whole[len(whole) // 2 :])
        caplog.clear()
        builds.build(model, choice, tmp_path)
        assert (file.read_bytes() == whole, "made again" in caplog.text) == (True, True)


def test_a_cut_kernel_library_is_made_again(llama, tmp_path):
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


def test_an_unwritable_cache_names_the_way_out(model, choice, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MercuryError, match=r"cannot write to .*MERCURY_CACHE_DIR"):
        builds.build(model, choice, tmp_path / "file" / "cache")
