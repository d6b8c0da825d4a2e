"""Downloading a model with the hub's real client, and finding it in the cache."""

import os
import shutil

import huggingface_hub
import pytest

from mercury_engines import MercuryError
from mercury_engines.models import hub as downloads
from mercury_engines.models.source import locate
from mercury_serve.config import Settings, with_pinned_revision
from tests.support.hub import hub_on

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture(params=[True, False], ids=["a hub", "a mirror with no listing"])
def hub(request, llama, tmp_path, monkeypatch):
    published = shutil.copytree(llama, tmp_path / "published")
    (published / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with hub_on() as hub:
        hub.commits["owner/tiny"], hub.lists_files = {FIRST: published}, request.param
        hub.files = sorted(os.listdir(published))
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(downloads, "_RETRY_PAUSES", (0, 0))
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        yield hub


@pytest.mark.parametrize("revision", [None, FIRST])
def test_a_model_is_fetched_whole_and_then_found_without_the_hub(hub, revision):
    folder = locate("owner/tiny", revision).folder
    assert sorted(os.listdir(folder)) == hub.files
    assert downloads.hub_snapshot(folder) == ("owner/tiny", FIRST)
    assert locate("owner/tiny", revision, offline=True).folder == folder


@pytest.mark.parametrize("lost", ["chat_template.jinja", "tokenizer.json", "model.safetensors"])
def test_a_download_that_lost_one_file_is_not_taken_for_a_model(hub, lost):
    hub.fault = lambda name: name == lost and (400, "")
    with pytest.raises(MercuryError, match="could not be downloaded"):
        locate("owner/tiny")
    with pytest.raises(downloads.NotDownloadedError):
        locate("owner/tiny", offline=True)
    hub.fault = lambda name: None
    assert sorted(os.listdir(locate("owner/tiny").folder)) == hub.files


def test_an_outage_is_waited_out_but_not_for_ever(hub, caplog):
    hub.fault = lambda name: (503, "")
    with pytest.raises(MercuryError, match="503"):
        locate("owner/tiny")
    caplog.clear()
    hub.fault = lambda name: caplog.text.count("trying again in") < 2 and (503, "")
    assert sorted(os.listdir(locate("owner/tiny").folder)) == hub.files


@pytest.mark.parametrize(
    ("name", "revision", "fault", "advice"),
    [
        ("owner/tiny", None, (403, "GatedRepo"), "accept its terms on the hub, and set HF_TOKEN"),
        ("owner/typo", None, None, "no such model; check the name, and set HF_TOKEN"),
        ("owner/tiny", "v9", None, "no branch, tag or commit 'v9'"),
    ],
)
def test_a_refusal_says_what_to_do(hub, name, revision, fault, advice):
    hub.fault = lambda name: fault
    with pytest.raises(MercuryError, match=advice):
        locate(name, revision)


def test_a_deployment_goes_on_unpinned_while_the_hub_is_down(hub):
    hub.fault = lambda name: (503, "")
    assert with_pinned_revision(Settings(model="owner/tiny")).pinned_revisions == {}


def test_a_push_changes_neither_a_half_cached_model_nor_a_pinned_one(hub, llama, tmp_path):
    settings = with_pinned_revision(Settings(model="owner/tiny"))
    hub.commits["owner/tiny"][SECOND] = llama
    assert locate("owner/tiny").folder.name == FIRST
    shutil.rmtree(tmp_path / "cache")
    assert settings.source().folder.name == FIRST
    assert locate("owner/tiny").folder.name == SECOND
