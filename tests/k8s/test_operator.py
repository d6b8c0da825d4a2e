"""Helm installs, upgrades and rolls back the chart while KubeRay's real operator runs. No pod starts."""

import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from pyarrow import fs

from mercury_engines.models.sources.object_store import version_of
from mercury_serve.protocol.access import digest
from tests.support.chart import CHART, EVERY_OPTION, ROOT, VALUES_FILES, container, groups_of
from tests.support.helm import RAY, Release, running_jobs
from tests.support.hub import hub_on
from tests.support.servers import eventually

ODD_SPELLINGS = Path(__file__).with_name("odd-spellings.yaml")
RELEASED = ROOT / "tests" / "stored" / "0.2.0" / "chart.tgz"
STANDALONE = {"mode": "standalone"}
BATCH = {"batch": {"input": "/in.csv", "output": "/out.csv"}}
LISTED = {"settings": {"keys": [{"name": "bot", "sha256": digest(b"bot")}]}}
NEW_IMAGE = {"image": {"repository": "other"}}
CASES = {file.name: [file] for file in (*VALUES_FILES, EVERY_OPTION, ODD_SPELLINGS)} | {
    "batch on GPUs": [CHART / "values-8gpu.yaml", CHART / "values-batch.yaml"],
    "standalone": [STANDALONE, {"env": [{"name": "MERCURY_THREADS", "value": "1"}]}],
}
FIRST, SECOND = "a" * 40, "b" * 40
_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def operated(plane):
    plane.start_kuberay()
    with running_jobs(plane):
        yield plane


@pytest.fixture
def hub(operated, tmp_path, monkeypatch):
    (published := tmp_path / "published").mkdir()
    (published / "config.json").write_text("{}")
    with hub_on() as hub:
        hub.published, hub.cache = published, tmp_path / "cache"
        for name in ("GSAI-ML/LLaDA-8B-Instruct", "inclusionAI/LLaDA2.0-mini", "org/a", "org/b"):
            hub.commits[name] = {FIRST: published}
        for name in ("HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.setattr(constants, name, str(hub.cache))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield hub


@pytest.fixture
def release(operated, hub):
    """Every test also shows that an uninstall finishes."""
    yield (release := Release(operated, f"m{next(_NUMBERS)}"))
    release.uninstall()


def specs(release):
    return {kind: found["spec"] for kind, found in release.workloads().items()}


def groups(release):
    for spec in specs(release).values():
        cluster = spec.get("rayClusterConfig") or spec.get("rayClusterSpec")
        yield from groups_of(cluster).values() if cluster else [spec]


def images(release):
    return {container(group)["image"].partition(":")[0] for group in groups(release)}


def clusters(release):
    return {each["metadata"]["name"]: each["spec"] for each in release.own("rayclusters", RAY)}


def rewritten(release):
    """The kinds of which the operator owns more than the status."""
    return {
        kind
        for kind, found in release.workloads().items()
        for entry in found["metadata"]["managedFields"]
        if entry["manager"] == "kuberay-operator" and "subresource" not in entry
    }


@pytest.mark.parametrize("case", CASES)
def test_a_release_is_upgraded_and_rolled_back_with_no_flag(release, case):
    release.helm("install", *CASES[case])
    first = specs(release)
    assert not rewritten(release)
    if case != "standalone":  # The operator adds containers, which must be restricted too.
        eventually(lambda: len(release.own("pods")) > 1)
    release.helm("upgrade", *CASES[case], NEW_IMAGE)
    assert images(release) == {"other"}
    release.rollback()
    assert specs(release) == first


def test_a_release_of_the_last_chart_needs_no_step_and_can_be_returned_to(release):
    volume = {"name": "data", "emptyDir": {"sizeLimit": "0.5Gi"}}
    old = [CHART / "values-gpu.yaml", BATCH, {"head": {"cpus": 0.5}, "volumes": [volume]}]
    release.helm("install", *old, chart=RELEASED)
    keys = release.secret("keys")
    assert rewritten(release) == {"rayservices", "rayjobs"}
    assert "conflict" in release.helm("upgrade", *old, chart=RELEASED, check=False).stderr

    release.helm("upgrade", *old, NEW_IMAGE, {"volumes": [volume | {"emptyDir": {}}]})
    assert images(release) == {"other"}
    assert "sizeLimit" not in json.dumps(specs(release))
    identity = release.secret("identity")

    release.rollback(1)
    assert images(release) == {"mercury-serve"}
    release.rollback(3)
    assert images(release) == {"other"}
    assert (release.secret("keys"), release.secret("identity")) == (keys, identity)


def test_a_deployment_that_was_scaled_is_upgraded(release):
    release.helm("install", STANDALONE)
    release.plane.run(f"kubectl scale deployment {release.name} --replicas 3")
    release.helm("upgrade", STANDALONE, {"settings": {"min_replicas": 2}})
    assert specs(release)["deployments"]["replicas"] == 2


def test_with_no_second_cluster_only_a_change_to_the_pods_replaces_the_first(release):
    values = CHART / "values-cpu.yaml"
    release.helm("install", values)
    first = eventually(lambda: clusters(release)).keys()
    release.helm("upgrade", values, {"settings": {"gateways": 2, "chunk_size": 8}})
    assert clusters(release).keys() == first

    def heads():
        return [container(each["headGroupSpec"])["image"] for each in clusters(release).values()]

    (old,) = heads()
    release.helm("upgrade", values, {"image": {"repository": "other", "tag": "v2"}})
    eventually(lambda: heads() == ["other:v2"])
    release.rollback()
    eventually(lambda: heads() == [old])


def test_a_live_cluster_gets_its_new_bounds_and_keeps_its_count(release):
    release.helm("install")
    (name,) = eventually(lambda: clusters(release))
    scaled = json.dumps([{"op": "add", "path": "/spec/workerGroupSpecs/1/replicas", "value": 3}])
    release.plane.run(["kubectl", "patch", "raycluster", name, "--type=json", "--patch", scaled])
    release.helm("upgrade", {"settings": {"gateways": 5}, "workers": {"main": {"maxPods": 8}}})
    found = clusters(release)[name]["workerGroupSpecs"]
    counts = [(each["minReplicas"], each["replicas"], each["maxReplicas"]) for each in found]
    assert counts == [(5, 2, 10), (1, 3, 10)]


def test_generated_keys_last_through_upgrades_and_give_way_to_listed_ones(release):
    assert f"{release.name}-serve-svc.team:8000" in release.helm("install").stdout
    keys, metrics = release.secret("keys"), release.secret("metrics")
    release.helm("upgrade", {"settings": {"deadline_ms": 1500}})
    assert release.secret("keys") == keys
    release.helm("upgrade", LISTED)
    assert release.secret("keys").keys() == {"keys.yaml"}
    release.helm("upgrade")
    generated = release.secret("keys")
    assert digest(generated["api-key"].encode()) in generated["keys.yaml"]
    release.rollback()
    assert json.loads(release.secret("keys")["keys.yaml"]) == LISTED["settings"]
    assert release.secret("metrics") == metrics


def test_an_upgrade_keeps_rotated_keys_after_the_generated_one_is_removed(release):
    release.helm("install", STANDALONE)
    rotated = {"keys.yaml": json.dumps(LISTED["settings"])}
    path = f"/api/v1/namespaces/team/secrets/{release.name}-keys"
    release.plane.patch(path, {"data": {"api-key": None}, "stringData": rotated})
    release.helm("upgrade", STANDALONE)
    assert release.secret("keys") == rotated


def test_a_release_keeps_its_id_whatever_its_keys_and_a_namesake_elsewhere_has_another(release):
    own_keys = {"secrets": {"keys": "own", "metricsKey": "own"}}
    release.helm("install", own_keys)
    first = release.secret("identity")
    release.helm("upgrade", LISTED)
    release.rollback()
    release.uninstall()
    release.helm("install", STANDALONE)
    assert release.secret("identity") == first

    release.uninstall()
    release.plane.run(f"kubectl delete secret {release.name}-identity")  # As in another cluster.
    release.helm("install", own_keys)
    assert release.secret("identity")["MERCURY_DEPLOYMENT_ID"] != first["MERCURY_DEPLOYMENT_ID"]


def test_a_section_of_a_pod_can_be_emptied(release):
    def values(volume, affinity):
        volumes = [{"name": "data", "emptyDir": volume}]
        return BATCH | {"volumes": volumes, "head": {"affinity": {"podAntiAffinity": affinity}}}

    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack"}]}
    release.helm("install", values({"sizeLimit": "1Gi"}, apart))
    release.helm("upgrade", values({}, {}))
    assert "sizeLimit" not in json.dumps(specs(release))
    assert "rack" not in json.dumps(specs(release))


def pinned(release):
    return json.loads(release.secret("revisions")["commits"])


def test_a_model_and_its_draft_model_are_pinned_when_they_are_first_deployed(release, hub):
    release.helm("install", STANDALONE, {"settings": {"model": "org/a"}})
    for commits in hub.commits.values():
        commits[SECOND] = hub.published
    shutil.rmtree(hub.cache)  # It went with the hook's pod.
    release.helm("upgrade", STANDALONE, {"settings": {"model": "org/a", "draft_model": "org/b"}})
    assert pinned(release) == {"org/a@main": FIRST, "org/b@main": SECOND}


def test_while_the_hub_fails_only_a_model_whose_commit_is_known_is_deployed(release, hub, capsys):
    release.helm("install", STANDALONE, {"settings": {"model": "org/a"}})
    first = specs(release), release.secret("keys")
    shutil.rmtree(hub.cache)
    hub.fault = lambda file: (403, "")
    unknown = {"settings": {"model": "org/b"}}
    refused = release.helm("upgrade", STANDALONE, LISTED, unknown, check=False)
    assert "pre-upgrade hooks failed" in refused.stderr
    assert "give its full commit as the revision" in capsys.readouterr().err
    assert (specs(release), release.secret("keys")) == first
    release.helm("upgrade", STANDALONE, {"settings": {"model": "org/b", "revision": SECOND}})
    release.rollback(1)
    assert pinned(release) == {"org/a@main": FIRST, f"org/b@{SECOND}": SECOND}


def test_a_model_in_a_bucket_is_pinned_by_the_pods_own_account(release, hub, monkeypatch):
    def copy_files(source, destination, source_filesystem):
        shutil.copy(source, destination)

    bucket = SimpleNamespace(from_uri=lambda url: (fs.LocalFileSystem(), str(hub.published)))
    monkeypatch.setattr(fs, "FileSystem", bucket)
    monkeypatch.setattr(fs, "copy_files", copy_files)
    release.plane.run("kubectl create serviceaccount reader")
    values = STANDALONE | {"serviceAccountName": "reader", "settings": {"model": "s3://b/m"}}
    release.helm("install", values)
    first = version_of("s3://b/m", None)
    (hub.published / "config.json").write_text('{"changed": true}')
    release.helm("upgrade", values)
    assert pinned(release) == {"s3://b/m@main": first}
    assert version_of("s3://b/m", None) != first
