"""Models in an object store. A local folder stands in for the bucket, behind Arrow's file system interface."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from pyarrow import fs

from mercury_engines import Engine, MercuryError
from mercury_engines.models.sources.hub import NotDownloadedError
from mercury_engines.models.sources.source import locate
from mercury_serve.config import Settings, with_pinned_revision
from tests.support.checkpoints import edit_json

URL = "s3://models/team/llama/"


@pytest.fixture
def bucket(llama_copy, tmp_path, monkeypatch):
    state = SimpleNamespace(folder=llama_copy, copied=[], is_down=False)

    def from_uri(url):
        if state.is_down:
            raise OSError("access denied")
        return fs.LocalFileSystem(), str(llama_copy)

    def copy_files(source, destination, source_filesystem):
        state.copied.append(source.rpartition("/")[2])
        shutil.copy(source, destination)

    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(fs, "FileSystem", SimpleNamespace(from_uri=from_uri))
    monkeypatch.setattr(fs, "copy_files", copy_files)
    (llama_copy / "optimizer.pt").touch()
    (llama_copy / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
    return state


def test_processes_that_start_together_fetch_each_file_once(bucket):
    locate(URL, weights=False)
    assert "model.safetensors" not in bucket.copied
    with ThreadPoolExecutor(4) as pool:
        assert len({source.folder for source in pool.map(locate, [URL] * 4)}) == 1
    assert sorted(bucket.copied) == sorted(
        {p.name for p in bucket.folder.iterdir()} - {"optimizer.pt"}
    )
    assert Engine.load(URL, backend="torch").model.source.folder != bucket.folder


def test_changed_objects_are_fetched_again_and_an_outage_leaves_the_copy_usable(bucket):
    with pytest.raises(NotDownloadedError):
        locate(URL, offline=True)
    first = locate(URL).folder
    edit_json(bucket.folder / "config.json", max_position_embeddings=64)
    second = locate(URL).folder
    bucket.is_down = True
    assert first != second == locate(URL).folder == locate(URL, offline=True).folder
    with pytest.raises(MercuryError, match="cannot fetch s3://models/other: access denied"):
        locate("s3://models/other")


def test_a_deployment_keeps_the_files_that_it_began_with_or_refuses_others(bucket, tmp_path):
    settings = with_pinned_revision(Settings(model=URL))
    first = settings.source().folder
    edit_json(bucket.folder / "config.json", max_position_embeddings=64)
    second = locate(URL).folder
    assert settings.source().folder == first != second
    shutil.rmtree(tmp_path / "home")
    with pytest.raises(MercuryError, match=f"set the revision to {second.name}"):
        settings.source()
    assert Settings(model=URL, revision=second.name).source().folder == second


def test_files_that_change_during_a_copy_are_not_kept_as_the_old_version(bucket, monkeypatch):
    settings, copy = with_pinned_revision(Settings(model=URL)), fs.copy_files

    def copy_after_an_upload(*arguments, **keywords):
        (bucket.folder / "model.safetensors").write_bytes(b"other weights")
        copy(*arguments, **keywords)

    monkeypatch.setattr(fs, "copy_files", copy_after_an_upload)
    with pytest.raises(MercuryError, match="changed while being copied"):
        settings.source()
    with pytest.raises(NotDownloadedError):
        settings.source(offline=True)


def test_a_url_that_holds_no_model_is_refused(bucket):
    (bucket.folder / "config.json").unlink()
    with pytest.raises(MercuryError, match=r"has no config\.json"):
        locate(URL)
    with pytest.raises(MercuryError, match="must start with s3://"):
        locate("https://example.com/model")
