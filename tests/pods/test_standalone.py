"""The chart's Deployment, in pods of the built image. The tests share one release and run in order."""

import pytest

from tests.pods.release import Release, wait_until

VALUES = {
    "mode": "standalone",
    "settings": {"min_replicas": 2},
    "workers": {"main": {"cpus": 1, "memory": "2Gi"}},
}


@pytest.fixture(scope="module")
def release(plane, hub):
    release = Release(plane, hub, VALUES)
    wait_until(lambda: len(release.ready("server")) == 2)
    yield release
    release.uninstall()


def wait_until_replaced(release, old):
    wait_until(lambda: len(release.ready("server")) == 2 and not old & set(release.pods("server")))


def test_a_pod_runs_as_its_own_user_on_a_read_only_root_and_needs_a_key(release):
    result = release.execute(min(release.ready("server")), "id --user; touch ~/file")
    assert result.stdout == "10001\n"
    assert "Read-only file system" in result.stderr
    assert release.status("wrong") == 401


def test_a_deleted_pod_fails_no_request(release):
    with release.streaming_load():
        for pod in sorted(release.ready("server")):  # One of them holds a caller's connection.
            release.plane.run(f"kubectl delete pod {pod}")
            wait_until_replaced(release, {pod})


@pytest.mark.parametrize("verb", ["upgrade", "rollback"])
def test_replacing_every_pod_fails_no_request(release, verb):
    old = release.ready("server")
    with release.streaming_load():
        if verb == "upgrade":
            release.helm("upgrade", chunk_size=128)
        else:
            release.plane.run("helm rollback m")
        wait_until_replaced(release, old)
    setting = release.execute(min(release.ready("server")), "printenv MERCURY_CHUNK_SIZE").stdout
    assert setting == ("128\n" if verb == "upgrade" else "")


def test_a_key_is_rotated_with_no_restart(release):
    before = release.ready("server")
    with release.streaming_load():
        release.rotate_key()
    assert release.ready("server") == before


def test_a_model_that_cannot_load_replaces_no_pod(release):
    before = release.ready("server")

    def failed_twice():
        new = [pod for name, pod in release.pods("server").items() if name not in before]
        statuses = [each for pod in new for each in pod["status"].get("containerStatuses", [])]
        return new[0]["metadata"]["name"] if statuses and statuses[0]["restartCount"] > 1 else None

    with release.streaming_load():
        release.helm("upgrade", model="/models/missing")
        pod = wait_until(failed_twice)
        wait_until(lambda: "does not exist" in release.plane.run(f"kubectl logs {pod}").stdout)
        assert release.ready("server") == before
        release.plane.run("helm rollback m")
        wait_until(lambda: set(release.pods("server")) == before)


def test_a_pod_over_its_memory_limit_is_restarted(release):
    release.exceed_memory(pod := min(release.ready("server")))

    def status():
        return release.pods("server")[pod]["status"]["containerStatuses"][0]

    wait_until(lambda: status()["restartCount"] and status()["ready"])
    assert status()["lastState"]["terminated"]["reason"] == "OOMKilled"
    with release.streaming_load():
        pass
