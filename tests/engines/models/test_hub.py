"""Finding a model in the Hugging Face cache."""

import os
import shutil

import httpx
import huggingface_hub
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError

from mercury_engines import MercuryError
from mercury_engines.models.hub import hub_snapshot
from mercury_engines.models.source import locate

COMMIT = "a" * 40


@pytest.fixture
def snapshot(llama, tmp_path, monkeypatch):
    """Puts a model in a private hub cache, and makes the hub itself unreachable."""

    def unreachable(*args, **kwargs):
        raise ConnectionError("no network\nand a second line")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    repository = tmp_path / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return shutil.copytree(llama, repository / "snapshots" / COMMIT)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_cached_model_is_found_without_the_hub(snapshot, revision):
    assert locate("owner/tiny", revision).folder == snapshot
    assert hub_snapshot(snapshot) == ("owner/tiny", COMMIT)


def test_an_interrupted_download_is_not_taken_for_a_model(snapshot):
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(MercuryError, match=r"could not be downloaded: no network$"):
        locate("owner/tiny")


def test_a_hub_that_lists_no_files_is_asked_for_each_by_name(snapshot, llama, monkeypatch):
    missing = {"response": httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1"))}

    def no_listing(*args, **kwargs):
        raise RemoteEntryNotFoundError("no tree", **missing)

    def one_file(repo, name, revision):
        if not (llama / name).exists():
            raise RemoteEntryNotFoundError(name, **missing)
        assert revision == (None if name == "config.json" else COMMIT)
        return shutil.copy(llama / name, snapshot)

    for path in snapshot.iterdir():
        path.unlink()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", no_listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", one_file)
    assert sorted(os.listdir(locate("owner/tiny").folder)) == sorted(os.listdir(llama))
