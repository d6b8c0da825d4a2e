"""The chart's RayService, in pods of the built image. The tests share one release and run in order."""

import json

import pytest

from tests.pods.operator import operating
from tests.pods.release import Release, wait_until

VALUES = {
    "settings": {"gateways": 1, "min_replicas": 2, "max_replicas": 2, "drain_seconds": 40},
    "head": {"memory": "3Gi"},
    "gateway": {"memory": "1500Mi"},
    "workers": {"main": {"cpus": 1, "memory": "2Gi", "minPods": 2, "maxPods": 2}},
}


@pytest.fixture(scope="module")
def release(plane, hub):
    plane.add_kuberay_crds()
    with operating(plane) as operator:
        release = Release(plane, hub, VALUES)
        release.operator = operator
        yield release
    # The real operator would remove it, once the clusters are gone.
    plane.patch("/apis/ray.io/v1/namespaces/team/rayservices/m", {"metadata": {"finalizers": None}})
    release.uninstall()


def application(release):
    return release.operator.applications[release.operator.active]


def running(release, *deployments):
    listed = application(release).get("deployments", {})  # It is empty while a new config is built.
    each = (listed.get(name, {}).get("replicas", ()) for name in deployments)
    return {r["replica_id"]: r for replicas in each for r in replicas if r["state"] == "RUNNING"}


def pod_of(release, replica):
    pods = release.pods("worker").items()
    return next(name for name, pod in pods if pod["status"].get("podIP") == replica["node_ip"])


def wait_until_replaced(release, old, deployments=("Replica",), count=2):
    def is_done():
        now = running(release, *deployments)
        return (
            application(release)["status"] == "RUNNING"
            and len(now.keys() - old) == len(now) == count
        )

    wait_until(is_done)


def test_pods_run_as_their_own_user_on_a_read_only_root_and_need_a_key(release):
    for role in ("head", "gateway", "worker"):
        result = release.execute(min(release.ready(role)), "id --user; touch ~/file")
        assert result.stdout == "10001\n"
        assert "Read-only file system" in result.stderr
    assert release.status("wrong") == 401


def test_a_deleted_replica_pod_fails_no_request(release):
    name, replica = min(running(release, "Replica").items())
    with release.streaming_load():
        release.plane.run(f"kubectl delete pod {pod_of(release, replica)}")
        wait_until_replaced(release, {name})


@pytest.mark.parametrize("verb", ["upgrade", "rollback"])
def test_replacing_every_replica_and_gateway_fails_no_request(release, verb):
    old = running(release, "Replica", "Gateway")
    with release.streaming_load():
        if verb == "upgrade":
            release.helm("upgrade", chunk_size=128)
        else:
            release.plane.run("helm rollback m")
        wait_until_replaced(release, old.keys(), ("Replica", "Gateway"), 3)


def test_a_key_is_rotated_with_no_restart(release):
    before = running(release, "Replica", "Gateway").keys()
    with release.streaming_load():
        release.rotate_key()
    assert running(release, "Replica", "Gateway").keys() == before


def test_a_replica_over_its_pods_memory_limit_is_replaced_and_fails_no_request(release):
    name, replica = min(running(release, "Replica").items())
    with release.streaming_load():
        release.exceed_memory(pod_of(release, replica))
        wait_until_replaced(release, {name})


def test_a_model_that_cannot_load_gets_no_traffic_even_if_it_may_scale_to_zero(
    release, hub, monkeypatch
):
    operator, (commits,) = release.operator, hub.commits.values()
    before, hub.commits["owner/no-weights"] = operator.active, commits
    monkeypatch.setattr(
        hub, "fault", lambda file: file == "model.safetensors" and (403, "GatedRepo")
    )

    def pending():
        return [each for name, each in list(operator.applications.items()) if name != before]

    with release.streaming_load():
        release.helm("upgrade", model="owner/no-weights", min_replicas=0)
        wait_until(lambda: "it is gated" in json.dumps(pending()))
        assert [each["status"] for each in pending()] == ["DEPLOYING"]
        assert operator.active == before
