"""Downloading a model with the hub's real client, and finding it in the cache."""

import os
import shutil

import huggingface_hub
import pytest

from mercury_engines import MercuryError
from mercury_engines.models.sources import hub as downloads
from mercury_engines.models.sources.source import locate
from mercury_serve.config import Settings, with_pinned_revision
from mercury_serve.replica.loading import load_engine
from mercury_serve.text.model_text import ModelText
from tests.support.hub import hub_on

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    published = shutil.copytree(llama, tmp_path / "published")
    (published / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (published / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
    with hub_on() as hub:
        hub.commits["owner/tiny"] = {FIRST: published}
        hub.files = sorted(os.listdir(published))
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        yield hub


@pytest.mark.parametrize("revision", [None, FIRST])
def test_a_model_is_fetched_whole_and_then_found_without_the_hub(hub, revision):
    folder = locate("owner/tiny", revision).folder
    assert sorted(os.listdir(folder)) == hub.files
    assert downloads.hub_snapshot(folder) == ("owner/tiny", FIRST)
    assert locate("owner/tiny", revision, offline=True).folder == folder


def test_a_mirror_may_answer_a_bare_404_for_the_files_that_a_model_lacks(hub):
    hub.fault = lambda name: name not in hub.files and (404, "")
    assert sorted(os.listdir(locate("owner/tiny").folder)) == hub.files


@pytest.mark.parametrize("lost", ["chat_template.jinja", "tokenizer.json", "model.safetensors"])
def test_a_download_that_lost_one_file_is_not_taken_for_a_model(hub, lost):
    hub.fault = lambda name: name == lost and (400, "")
    with pytest.raises(MercuryError, match="could not be downloaded"):
        locate("owner/tiny")
    with pytest.raises(downloads.NotDownloadedError):
        locate("owner/tiny", offline=True)
    hub.fault = lambda name: None
    assert sorted(os.listdir(locate("owner/tiny").folder)) == hub.files


def test_an_outage_is_waited_out_but_not_for_ever(hub):
    hub.fault = lambda name: (503, "")
    with pytest.raises(MercuryError, match="503"):
        locate("owner/tiny")
    faults = [(503, ""), (429, ""), (500, ""), (503, "")]
    hub.fault = lambda name: faults and faults.pop()
    hub.transfer_faults += [502, 503]
    assert sorted(os.listdir(locate("owner/tiny").folder)) == hub.files


@pytest.mark.parametrize(
    ("name", "revision", "fault", "advice"),
    [
        ("owner/tiny", None, (403, "GatedRepo"), "accept its terms on the hub, and set HF_TOKEN"),
        ("owner/typo", None, None, "no such model; check the name, and set HF_TOKEN"),
        ("owner/tiny-GGUF", None, (404, "EntryNotFound"), "GGUF files are not supported"),
        ("owner/typo", None, (404, "RepoNotFound"), "no such model"),
        ("owner/typo", None, (404, ""), "found no config.json; check the name"),
        ("owner/tiny", "v9", None, "no branch, tag or commit 'v9'"),
    ],
)
def test_a_refusal_says_what_to_do(hub, name, revision, fault, advice):
    hub.fault = lambda name: fault
    with pytest.raises(MercuryError, match=advice):
        locate(name, revision)


def test_while_the_hub_is_down_a_deployment_takes_a_commit_that_it_knows_or_is_refused(hub):
    def pins(**settings):
        return with_pinned_revision(Settings(model="owner/tiny", **settings)).pinned_revisions

    hub.fault = lambda name: (503, "")
    with pytest.raises(MercuryError, match=r"503.*give its full commit"):
        pins()
    assert pins(revision=SECOND) == {f"owner/tiny@{SECOND}": SECOND}
    hub.fault = lambda name: None
    locate("owner/tiny", weights=False)
    hub.fault = lambda name: (503, "")
    assert pins() == {"owner/tiny@main": FIRST}


def test_a_push_does_not_change_the_draft_model_that_a_replica_loads(
    hub, llama, stranger, tmp_path
):
    given = {"model": str(llama), "draft_model": "owner/tiny", "backend": "torch"}
    settings = with_pinned_revision(Settings(**given))
    hub.commits["owner/tiny"][SECOND] = stranger
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    load_engine(settings, ModelText.load(settings))
    assert os.listdir(tmp_path / "cache/models--owner--tiny/snapshots") == [FIRST]
    assert Settings(**given, draft_revision=SECOND).draft_source().folder.name == SECOND


def test_a_revision_of_a_folder_is_refused(llama):
    with pytest.raises(MercuryError, match="has no revisions"):
        locate(str(llama), "v2")


def test_a_push_changes_neither_a_half_cached_model_nor_a_pinned_one(hub, llama, tmp_path):
    settings = with_pinned_revision(Settings(model="owner/tiny"))
    hub.commits["owner/tiny"][SECOND] = llama
    assert locate("owner/tiny").folder.name == FIRST
    shutil.rmtree(tmp_path / "cache")
    assert settings.source().folder.name == FIRST
    assert locate("owner/tiny").folder.name == SECOND
