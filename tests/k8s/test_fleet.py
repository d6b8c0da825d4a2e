"""The chart's Serve config on a head, a gateway node and two replica nodes, while things go wrong.

The tests share the cluster and run in order.
"""

import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from mercury_serve.protocol.access import digest
from tests.support.chart import CHART, groups_of, render, serve_config, service_groups
from tests.support.load import unchanged_answers
from tests.support.pods import Pods
from tests.support.servers import (
    Endpoint,
    eventually,
    joined,
    json_lines,
    loopback_only,
    none_survive,
    saying,
    write_rows,
)

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]

CLIENTS = 4
TIMEOUT_SECONDS = 300  # The limit of every wait.


def wait_until(condition):
    return eventually(lambda: time.sleep(1) or condition(), TIMEOUT_SECONDS)


def ask(server, number):
    events = server.events(
        messages=saying(f"Question {number}"),
        max_tokens=700,
        ignore_eos=True,
        temperature=1.2,
        seed=number,
        quality=(quality := ("high", "low")[number % 2]),
        min_quality=quality,
    )
    assert events[-1]["choices"][0]["finish_reason"] == "length", events[-1]
    return joined(events)


@pytest.fixture(scope="module")
def fleet(converted):
    with (
        loopback_only(),
        tempfile.TemporaryDirectory(
            prefix="mercury-", dir="/tmp", ignore_cleanup_errors=True
        ) as folder,
        closing(Pods(Path(folder))) as pods,
    ):
        settings = {
            "model": str(converted),
            "served_model_name": "tiny",
            "precision": "fp32",
            "gateways": 1,
            "threads": 1,
            "min_replicas": 2,
            "max_replicas": 2,
            "log_file": f"{folder}/log",
        }
        values = {"settings": settings, "workers": {"main": {"cpus": 1, "maxPods": 2}}}
        objects = render(values)
        pods.keys_file.write_text(json.dumps({"keys": [{"name": "a", "sha256": digest(b"first")}]}))
        groups = service_groups(objects)
        pods.start(groups["head"])
        pods.start(groups["gateway"])
        nodes = [pods.start(groups["main"]) for _ in range(2)]
        server = Endpoint(pods.port)
        server.http.headers["authorization"] = "Bearer first"
        server.http.timeout = TIMEOUT_SECONDS

        def upgrade(**changes):
            settings.update(changes)
            pods.apply(serve_config(render(values)))

        upgrade()
        wait_until(lambda: pods.application()["status"] in ("RUNNING", "DEPLOY_FAILED"))
        assert pods.application()["status"] == "RUNNING", pods.application()["message"]
        wait_until(lambda: server.health() == 200)
        undisturbed = [ask(server, number) for number in range(CLIENTS)]
        yield SimpleNamespace(**locals())


def streaming_load(fleet):
    return unchanged_answers(lambda number: ask(fleet.server, number), fleet.undisturbed)


def moved(fleet):
    return fleet.server.metric("mercury_failovers_total", outcome="moved")


def busy_replica(fleet, pid=None):
    """Waits until a replica is generating, and returns its process. With `pid`, only that one will do."""
    replicas = fleet.pods.application()["deployments"]["Replica"]["replicas"]
    replicas = [replica for replica in replicas if pid in (None, replica["pid"])]

    def running(replica):
        return fleet.server.metric("mercury_sequences_running", replica=replica["replica_id"])

    return psutil.Process(eventually(lambda: next(filter(running, replicas), None))["pid"])


def node_of(fleet, process):
    (node,) = set(fleet.nodes) & set(process.parents())
    return next(each for each in fleet.nodes if each == node)


def wait_for_replacement(fleet, lost):
    wait_until(lambda: len(now := fleet.pods.replicas("Replica")) == 2 and not now & lost)


def test_it_answers_only_with_a_key_and_runs_each_part_on_its_own_nodes(fleet):
    assert len(set(fleet.undisturbed)) == CLIENTS
    assert httpx.get(f"{fleet.server.url}/v1/models", trust_env=False).status_code == 401
    assert fleet.server.http.get("/-/healthz").status_code == 200
    without_token = {"authorization": ""}
    assert fleet.pods.dashboard.get("/api/jobs/", headers=without_token).status_code == 401
    deployments = fleet.pods.application()["deployments"]
    nodes = {name: {r["node_id"] for r in each["replicas"]} for name, each in deployments.items()}
    assert nodes["Gateway"] == nodes["Ledger"]
    assert len(nodes["Replica"] - nodes["Gateway"]) == 2
    lines = json_lines(Path(fleet.settings["log_file"]).read_text())
    assert sum(line.get("completion_tokens") == 700 for line in lines) == CLIENTS


def test_the_dashboard_and_the_alerts_use_only_what_the_service_exposes(fleet):
    families = text_string_to_metric_families(fleet.server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    for file in ("alerts.yaml", "dashboard.json"):
        text = (CHART / "files" / file).read_text().replace('\\"', '"')
        uses = re.findall(r"(?<!:)\b(mercury_\w+)(?:\{(.*?)\})?", text)
        assert len(uses) > 8
        for name, selector in uses:
            labels = [sample.labels for sample in samples if sample.name == name]
            assert labels, f"{file} uses {name}"
            for label, value in re.findall(r'(\w+)=~?"(.*?)"', selector):
                pattern = ".*" if value.startswith("$") else value
                assert label == "job" or any(
                    label in each and re.fullmatch(pattern, each[label]) for each in labels
                ), f"{file} uses {name} with {label}={value}"


def test_a_killed_replica_fails_no_request(fleet):
    before = moved(fleet)
    with streaming_load(fleet):
        (replica := busy_replica(fleet)).kill()
        wait_for_replacement(fleet, {replica.pid})
    assert moved(fleet) > before
    assert not replica.is_running()


def test_a_replica_that_freezes_just_after_starting_is_ended_and_fails_no_request(fleet):
    """Ray may be unable to kill so young a replica, which the last test has just started."""
    young = max(map(psutil.Process, fleet.pods.replicas("Replica")), key=psutil.Process.create_time)
    before = moved(fleet)
    with streaming_load(fleet):
        busy_replica(fleet, young.pid).send_signal(signal.SIGSTOP)
        wait_for_replacement(fleet, {young.pid})
    assert moved(fleet) > before
    wait_until(lambda: none_survive([young]))


def test_a_lost_node_fails_no_request(fleet):
    before = moved(fleet)
    with streaming_load(fleet):
        fleet.pods.kill(node_of(fleet, replica := busy_replica(fleet)))
        fleet.nodes.append(fleet.pods.start(fleet.groups["main"]))
        wait_for_replacement(fleet, {replica.pid})
    assert moved(fleet) > before


def test_a_node_that_gets_sigterm_drains_first(fleet):
    before = moved(fleet)
    with streaming_load(fleet):
        node = node_of(fleet, replica := busy_replica(fleet))
        node.terminate()
        fleet.nodes.append(fleet.pods.start(fleet.groups["main"]))
        node.wait(TIMEOUT_SECONDS)
        wait_for_replacement(fleet, {replica.pid})
    assert moved(fleet) == before


def test_keys_limits_and_bounds_change_with_nothing_restarted(fleet):
    pods, server = fleet.pods, fleet.server
    before = pods.replicas("Replica"), pods.replicas("Gateway")
    pods.keys_file.write_text(json.dumps({"keys": [{"name": "new", "sha256": digest(b"new")}]}))
    wait_until(lambda: server.chat(max_tokens=1).status_code == 401)
    server.http.headers["authorization"] = "Bearer new"
    fleet.upgrade(max_body_bytes=1000, min_replicas=1)
    wait_until(lambda: server.chat(max_tokens=1, messages=saying("x" * 1000)).status_code == 413)
    wait_until(lambda: pods.application()["status"] == "RUNNING")
    assert server.chat(max_tokens=1).status_code == 200
    assert (pods.replicas("Replica"), pods.replicas("Gateway")) == before


def test_a_bad_config_leaves_the_service_serving(fleet):
    pods = fleet.pods
    before = pods.replicas("Replica")
    pods.start(fleet.groups["main"])  # As the node autoscaler would, for an update's extra replica.
    misspelt = serve_config(fleet.objects)
    misspelt["applications"][0]["args"]["settings"]["chunk_sise"] = 1
    with streaming_load(fleet):
        pods.apply(misspelt)
        wait_until(lambda: "chunk_sise" in pods.application()["message"])
        fleet.upgrade(method="masked")  # Only a process that reads the model can refuse this.
        wait_until(lambda: "'masked' is not available" in json.dumps(pods.application()))
        assert ask(fleet.server, 0) == fleet.undisturbed[0]
        assert pods.replicas("Replica") == before
        del fleet.settings["method"]
        fleet.upgrade()
        wait_until(lambda: pods.application()["status"] == "RUNNING")


def test_a_rolling_update_fails_no_request(fleet):
    pods = fleet.pods
    old = pods.replicas("Replica") | pods.replicas("Gateway")
    pods.start(fleet.groups["gateway"])  # As the node autoscaler would, for the extra gateway.
    with streaming_load(fleet):
        fleet.upgrade(chunk_size=64)
        wait_until(lambda: not any(map(psutil.pid_exists, old)))
        wait_until(lambda: pods.application()["status"] == "RUNNING")
    assert len(pods.replicas("Replica")) == 2
    wait_until(fleet.server.is_idle)


def test_the_batch_jobs_entrypoint_runs(fleet, tmp_path):
    assert fleet.pods.dashboard.delete("/api/serve/applications/").is_success
    source, output = write_rows(tmp_path / "it's $HOME.jsonl", 8), tmp_path / "out.jsonl"
    batch = {"input": str(source), "output": str(output), "args": ["--max-tokens", 3]}
    job = render(fleet.values | {"batch": batch})["RayJob", "m-batch"]["spec"]
    environment = fleet.pods.environment(groups_of(job["rayClusterSpec"])["head"])
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    command, _ = job["entrypoint"].split(" >>/proc/1/fd/1")
    result = subprocess.run(command, shell=True, env=environment, stdout=subprocess.PIPE)
    assert json.loads(result.stdout)["rows_generated"] == len(json_lines(output.read_text())) == 8
