"""Helm releases on a control plane that has no node."""

import base64
import json
import threading
import traceback
from contextlib import contextmanager
from datetime import UTC, datetime

from mercury_serve.deploy import helm_hook
from tests.support.chart import CHART, container
from tests.support.servers import eventually

RAY = "apis/ray.io/v1"


@contextmanager
def running_jobs(plane):
    """Stands in for the Jobs' pods, so that Helm runs its hooks in their real order.

    The chart's hook runs here, with only the rights of its pod's account. Any other Job just completes.
    """
    stop = threading.Event()

    def watch():
        while not stop.wait(0.1):
            for job in plane.listed("jobs", "apis/batch/v1"):
                if not job["status"]:
                    path = f"/apis/batch/v1/namespaces/team/jobs/{job['metadata']['name']}/status"
                    plane.patch(path, {"status": _outcome(plane, job["spec"])})

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _outcome(plane, job):
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    command = container(job)["command"]
    try:
        if helm_hook.__name__ in command:
            token = plane.token_of(job["template"]["spec"]["serviceAccountName"])
            namespace = helm_hook.Namespace(plane.url, "team", token, plane.authority)
            helm_hook.run(namespace, json.loads(command[-1].replace("$$", "$")))
    except Exception:
        traceback.print_exc()
        return {"startTime": now, "conditions": _true("FailureTarget", "Failed")}
    conditions = _true("SuccessCriteriaMet", "Complete")
    return {"startTime": now, "completionTime": now, "succeeded": 1, "conditions": conditions}


def _true(*conditions):
    return [{"type": each, "status": "True"} for each in conditions]


class Release:
    """Helm is given no flag but the values."""

    def __init__(self, plane, name):
        self.plane, self.name = plane, name

    def helm(self, verb, *values, chart=CHART, check=True):
        """Each of `values` is a file or a mapping, and a later one takes precedence."""
        command = ["helm", verb, self.name, chart]
        # Given no values at all, an upgrade would keep the last ones.
        for number, each in enumerate([{"image": {"pullPolicy": "IfNotPresent"}}, *values]):
            file = each
            if isinstance(each, dict):
                (file := self.plane.folder / f"values-{number}.json").write_text(json.dumps(each))
            command += ["--values", file]
        result = self.plane.run(command, check=check)
        self._await_operator()
        return result

    def rollback(self, revision=""):
        self.plane.run(f"helm rollback {self.name} {revision}")
        self._await_operator()

    def uninstall(self):
        self.plane.run(f"helm uninstall {self.name}")
        eventually(lambda: not self.workloads())

    def workloads(self):
        """Its RayService, RayJob and Deployment, by kind."""
        kinds = (("rayservices", RAY), ("rayjobs", RAY), ("deployments", "apis/apps/v1"))
        return {kind: each for kind, group in kinds for each in self.own(kind, group)}

    def own(self, kind, group="api/v1"):
        selector = f"labelSelector=app.kubernetes.io/instance={self.name}"
        return self.plane.listed(f"{kind}?{selector}", group)

    def secret(self, suffix):
        data = self.plane.get(f"secret {self.name}-{suffix}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _await_operator(self):
        """An upgrade that came before the operator had seen the object could not conflict with it."""
        eventually(lambda: all(map(_is_reconciled, self.workloads().items())))


def _is_reconciled(workload):
    kind, found = workload
    status = found.get("status", {})
    cluster = status.get("pendingServiceStatus", status).get("rayClusterName")
    has_finalizer = kind == "rayjobs" or "finalizers" in found["metadata"]
    return kind == "deployments" or (cluster and has_finalizer)
