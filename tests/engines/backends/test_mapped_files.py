"""A file that is written to while it is served gives the same answers, or none."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from mercury_engines import Engine, MercuryError, Sampling
from mercury_engines.backends.builds import cache_root
from mercury_engines.backends.native.library import load_kernels, usable_sets
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from mercury_engines.models.weights.adapters import ADAPTER_WEIGHTS, AdapterFiles
from mercury_serve.config import Settings
from mercury_serve.replica.loading import load_engine, start_async_engine
from mercury_serve.text.model_text import ModelText
from tests.support.servers import eventually, serving

FILES = [("native", "weights.bin"), ("native", "tables.bin"), ("onnxruntime", "weights.bin")]
# SIGBUS would end pytest too, so these run in a process of their own.
TRUNCATING = """
import mmap, os, pathlib, sys, tempfile
from mercury_engines import Engine, MercuryError, Sampling

model, cache = sys.argv[1], pathlib.Path(sys.argv[2])
engines = []
for backend, name in [("native", "*.so"), *{files}]:
    folder = cache / str(len(engines))
    engines.append(engine := Engine.load(model, backend=backend, cache_dir=folder, threads=3))
    (before,) = engine.generate([[1] * 200], Sampling(max_new_tokens=4, temperature=0))
    os.truncate(next(folder.rglob(name)), 0)
    try:
        (after,) = engine.generate([[1] * 200], Sampling(max_new_tokens=4, temperature=0))
        print(after.token_ids == before.token_ids, flush=True)
    except MercuryError as error:
        print("in use" in str(error) and not engine.loop.is_alive and "refused", flush=True)
with tempfile.TemporaryFile(dir=cache) as file:
    file.truncate(10)
    unrelated = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    unrelated[0]
"""
WITHOUT_PROC = """
import mmap, os, pathlib, sys
from mercury_engines.backends.mapped_files import MappedFiles

def readlink(path):
    raise FileNotFoundError(path)

os.readlink, path = readlink, pathlib.Path(sys.argv[1])
watched, data = MappedFiles([path]), mmap.mmap(os.open(path, os.O_RDWR), 0)
os.truncate(path, 0)
data[0]
"""


def answer(engine, **settings):
    (result,) = engine.generate(
        [[*b"Hello"]], Sampling(max_new_tokens=6, temperature=0, **settings)
    )
    return result.token_ids


def zero_half(path, keep_time=False):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(status.st_size // 2))
    if keep_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def new_cache(folder):
    """Returns a cache that holds only the compiled kernels."""
    load_kernels(None)
    (folder / "native").mkdir(parents=True)
    for path in cache_root(None).glob(f"native/kernels-{usable_sets()[0]}-????????????????.*"):
        shutil.copy(path, folder / "native")
    return folder


@pytest.mark.parametrize(("backend", "name"), FILES)
@pytest.mark.parametrize("keep_time", [False, True])
def test_an_overwritten_build_answers_no_more(llama, tmp_path, caplog, backend, name, keep_time):
    options = {"backend": backend, "cache_dir": new_cache(tmp_path / "cache")}
    engine = Engine.load(llama, **options)
    before, path = answer(engine), next(tmp_path.rglob(name))
    zero_half(path, keep_time)
    assert answer(Engine.load(llama, **options)) == before  # This one builds it again.
    with pytest.raises(MercuryError, match="was written to while in use"):
        answer(engine)
    assert not engine.loop.is_alive
    assert caplog.text.count(f"{path} was written to") == 1


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_a_build_that_is_touched_or_deleted_gives_the_same_answers(llama, tmp_path, backend):
    engine = Engine.load(llama, backend=backend, cache_dir=new_cache(tmp_path / "cache"))
    before, path = answer(engine), next(tmp_path.rglob("weights.bin"))
    path.touch()
    path.chmod(0o600)
    assert answer(engine) == before
    shutil.rmtree(tmp_path / "cache")
    assert (answer(engine), engine.loop.is_alive) == (before, True)


def test_a_truncated_build_raises_and_any_other_bus_error_stays_fatal(llama, tmp_path):
    for index in range(1 + len(FILES)):
        new_cache(tmp_path / str(index))
    command = [sys.executable, "-c", TRUNCATING.format(files=FILES), llama, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert done.stdout.split() == ["True", *["refused"] * len(FILES)], done.stderr
    assert done.returncode == -signal.SIGBUS


def test_a_truncated_file_that_cannot_be_unmapped_ends_the_process_and_does_not_hang_it(tmp_path):
    (path := tmp_path / "weights.bin").write_bytes(b"weights")
    command = [sys.executable, "-c", WITHOUT_PROC, path]
    done = subprocess.run(command, stderr=subprocess.DEVNULL, timeout=20, cwd=tmp_path)
    assert done.returncode == -signal.SIGBUS


@pytest.mark.parametrize("quality", ["high", "instant"])
def test_a_draft_models_build_is_watched_too(llama, stranger, tmp_path, quality):
    engine = Engine.load(llama, draft_model=stranger, cache_dir=new_cache(tmp_path / "cache"))
    zero_half(next(tmp_path.rglob(f"{Model(locate(stranger)).fingerprint}*/weights.bin")))
    with pytest.raises(MercuryError, match="was written to while in use"):
        answer(engine, quality=quality)
    assert not engine.loop.is_alive


@pytest.mark.parametrize("is_asked", [False, True])
def test_health_fails_with_or_without_a_request(llama, tmp_path, is_asked):
    cache = new_cache(tmp_path / "cache")
    settings = Settings(model=str(llama), served_model_name="tiny", cache_dir=cache)
    text = ModelText.load(settings)
    with serving(
        settings, text, start_async_engine(load_engine(settings, text), settings, text)
    ) as server:
        assert server.chat(max_tokens=2).status_code == 200
        zero_half(next(cache.rglob("weights.bin")))
        if is_asked:
            assert server.chat(max_tokens=2).status_code == 503
        eventually(lambda: server.health() == 503)


def test_torch_keeps_no_mapping_of_a_checkpoint(converted, tmp_path):
    folder = shutil.copytree(converted, tmp_path / "model")
    engine = Engine.load(folder, backend="torch", precision="fp32")
    assert answer(engine)
    with open("/proc/self/maps") as maps:
        assert str(folder) not in maps.read()


def test_an_adapter_that_is_cut_off_while_it_is_read_is_refused(llama, adapters, tmp_path):
    folder, model = shutil.copytree(adapters[0] / "qv", tmp_path / "qv"), Model(locate(llama))
    files = AdapterFiles(folder, model.config, model.original)
    os.truncate(folder / ADAPTER_WEIGHTS, 100)
    with pytest.raises(MercuryError, match="still being written"):
        files.read()
