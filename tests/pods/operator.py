"""A stand-in for KubeRay's operator and Ray's node autoscaler, for one RayService.

It makes the pods, replaces lost ones, adds one for a replica that has no node, and sends the Serve config. A
change to the pods makes a second cluster, to which the Service moves once its application runs.
"""

import hashlib
import json
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from copy import deepcopy

import httpx
import yaml

from tests.support.chart import groups_of

_TOKEN = "the-operators-token"
_CLUSTER, _GROUP = "ray.io/cluster", "ray.io/group"
_PATIENCE_SECONDS = 15


class Operator:
    def __init__(self, plane):
        self.plane, self.active, self.applications = plane, None, {}
        self._sent, self._waiting_since, self._specs = {}, {}, {}
        authorization = {"authorization": f"Bearer {_TOKEN}"}
        self._dashboard = httpx.Client(headers=authorization, timeout=30, trust_env=False)

    def reconcile(self):
        services, pods = (
            self.plane.listed("rayservices", "apis/ray.io/v1"),
            self.plane.listed("pods"),
        )
        if not services:
            return
        spec = services[0]["spec"]
        wanted = hashlib.sha256(json.dumps(spec["rayClusterConfig"]).encode()).hexdigest()[:8]
        self._specs[wanted] = spec
        for cluster, its_spec in list(self._specs.items()):
            if cluster not in (wanted, self.active):
                del self._specs[cluster]
                self.plane.run(f"kubectl delete pods --wait=false --selector {_CLUSTER}={cluster}")
                continue
            own = [pod for pod in pods if pod["metadata"]["labels"].get(_CLUSTER) == cluster]
            with suppress(httpx.HTTPError):
                self._reconcile_cluster(cluster, its_spec, own)
        is_running = self.applications.get(wanted, {}).get("status") == "RUNNING"
        if wanted != self.active and is_running and self._ready(wanted, pods, "gateway"):
            service = spec["serveService"] | {"apiVersion": "v1", "kind": "Service"}
            service["spec"]["selector"] = {_CLUSTER: wanted}
            self.plane.apply(service)
            time.sleep(spec["rayClusterDeletionDelaySeconds"] if self.active else 0)
            self.active = wanted

    def _reconcile_cluster(self, cluster, spec, pods):
        groups = groups_of(spec["rayClusterConfig"])
        for pod in pods:
            if pod["status"]["phase"] in ("Failed", "Succeeded"):
                self.plane.run(f"kubectl delete pod {pod['metadata']['name']}", check=False)
        if not self._live(pods, "head"):
            self._create(cluster, "head", groups["head"], None)
        if not (heads := self._ready(cluster, pods, "head")):
            return
        address = heads[0]["status"]["podIP"]
        url = f"http://{address}:8265/api/serve/applications/"
        if self._sent.get(address) != spec["serveConfigV2"]:
            self._dashboard.put(url, json=yaml.safe_load(spec["serveConfigV2"])).raise_for_status()
            self._sent[address] = spec["serveConfigV2"]
        found = (
            self._dashboard.get(url).raise_for_status().json()["applications"].get("mercury", {})
        )
        self.applications[cluster] = found
        for name, group in list(groups.items())[1:]:
            deployment = found.get("deployments", {}).get(
                "Gateway" if name == "gateway" else "Replica"
            )
            replicas = (deployment or {}).get("replicas", [])
            count, now = len(self._live(pods, name)), time.monotonic()
            lacks_node = any(not replica.get("node_id") for replica in replicas)
            if not lacks_node or len(self._ready(cluster, pods, name)) < count:
                self._waiting_since[cluster, name] = now
            has_waited = (
                now - self._waiting_since.setdefault((cluster, name), now) > _PATIENCE_SECONDS
            )
            if count < group["replicas"] or (has_waited and count < group["maxReplicas"]):
                self._create(cluster, name, group, address)
                self._waiting_since[cluster, name] = now

    def _create(self, cluster, name, group, head):
        pod = deepcopy(group["template"]) | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["generateName"] = f"m-{cluster}-{name}-"
        pod["metadata"]["labels"] |= {_CLUSTER: cluster, _GROUP: name}
        flags = [f"--{flag}={value}" for flag, value in group["rayStartParams"].items()]
        flags += [f"--address={head}:6379"] if head else ["--head", "--dashboard-host=0.0.0.0"]
        (container,) = pod["spec"]["containers"]
        start = f"ray start --block --dashboard-agent-listen-port=52365 {' '.join(flags)}"
        container["command"] = ["/bin/bash", "-c", "--", f"ulimit -n 65536; {start}"]
        variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
        container["env"] += [{"name": name, "value": value} for name, value in variables.items()]
        container["volumeMounts"].append({"name": "shared-mem", "mountPath": "/dev/shm"})
        pod["spec"]["volumes"].append({"name": "shared-mem", "emptyDir": {"medium": "Memory"}})
        pod["spec"]["restartPolicy"] = "Never"
        self.plane.run("kubectl create --filename -", [pod])

    @staticmethod
    def _live(pods, group):
        return [
            pod
            for pod in pods
            if pod["metadata"]["labels"].get(_GROUP) == group
            and "deletionTimestamp" not in pod["metadata"]
        ]

    def _ready(self, cluster, pods, group):
        own = (pod for pod in pods if pod["metadata"]["labels"].get(_CLUSTER) == cluster)
        return list(filter(is_ready, self._live(own, group)))


def is_ready(pod):
    statuses = pod["status"].get("containerStatuses", [])
    return bool(statuses and statuses[0]["ready"]) and "deletionTimestamp" not in pod["metadata"]


@contextmanager
def operating(plane):
    operator, stop = Operator(plane), threading.Event()

    def run():
        while not stop.wait(3):
            try:
                operator.reconcile()
            except Exception:  # As a real operator does, it reports the error and tries again.
                traceback.print_exc()

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield operator
    finally:
        stop.set()
        thread.join()
