"""The chart against a real Kubernetes API server. No operator runs, and no pod."""

import base64
import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from mercury_serve.deploy import helm_hook
from tests.support.chart import CHART, container, groups_of, render
from tests.support.kubernetes import ControlPlane
from tests.support.servers import loopback_only

INCREMENTAL = {"upgrade": {"strategy": "Incremental", "gatewayClassName": "istio"}}
CASES = {file.name: ({}, [file]) for file in sorted(CHART.glob("values*.yaml"))} | {
    "every option": ({}, [Path(__file__).with_name("every-option.yaml")]),
    "standalone": ({"mode": "standalone", "secrets": {"tls": "tls"}}, []),
    "standalone on GPUs": ({"mode": "standalone"}, [CHART / "values-8gpu.yaml"]),
    "incremental": (INCREMENTAL, []),
    "batch on GPUs": ({}, [CHART / "values-8gpu.yaml", CHART / "values-batch.yaml"]),
}
NVIDIA_RUNTIME = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}
STRICT = "apply --server-side --dry-run=server --validate=strict --namespace team --filename -"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    flags = "--endpoint-reconciler-type none --disable-admission-plugins ServiceAccount"
    with loopback_only(), ExitStack() as cleanup:
        plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"), cleanup, flags=flags)
        plane.apply(NVIDIA_RUNTIME)
        yield plane


@pytest.fixture(scope="module")
def run(plane):
    return plane.run


@pytest.fixture(scope="module")
def kuberay(plane):
    plane.add_kuberay_crds()


def pods_of(objects):
    """A CRD checks only the shape of a pod's template, so each is also sent as a pod."""
    for (kind, own_name), each in objects.items():
        spec = each.get("spec", {})
        cluster = spec.get("rayClusterConfig") or spec.get("rayClusterSpec")
        groups = (
            groups_of(cluster) if cluster else {kind.lower(): spec} if "template" in spec else {}
        )
        for name, group in groups.items():
            metadata = group["template"]["metadata"] | {"name": f"{own_name}-{name}"}
            yield group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}


@pytest.mark.parametrize("case", CASES)
def test_kubernetes_own_objects_and_every_pod_pass_strict_validation(run, case):
    objects = render(*CASES[case])
    own = [each for each in objects.values() if not each["apiVersion"].startswith("ray.io")]
    sent = [*own, *pods_of(objects)]
    assert run(f"kubectl {STRICT}", sent).stdout.count("serverside-applied") == len(sent) > 2


@pytest.mark.parametrize("case", [name for name in CASES if "standalone" not in name])
def test_kuberays_objects_pass_strict_validation(run, kuberay, case):
    sent = [each for each in render(*CASES[case]).values() if each["kind"].startswith("Ray")]
    assert run(f"kubectl {STRICT}", sent).stdout.count("serverside-applied") == 1


def test_the_server_refuses_a_misspelt_field_and_a_pod_that_is_root(run, kuberay):
    objects = render()
    service, pod = objects["RayService", "m"], next(pods_of(objects))
    service["spec"]["serveConfig2"] = ""
    pod["spec"]["securityContext"]["runAsUser"] = 0
    refusals = run(f"kubectl {STRICT}", [service, pod], check=False).stderr
    assert "serveConfig2" in refusals
    assert "runAsUser=0" in refusals


def run_hook(plane, values=None):
    """Runs what the hook's pod would, with only the rights of its service account."""
    objects = render(values)
    plane.apply(*(objects[kind, "m-prepare"] for kind in ("ServiceAccount", "Role", "RoleBinding")))
    token = plane.run("kubectl create token m-prepare").stdout.strip()
    plan = json.loads(container(objects["Job", "m-prepare"]["spec"])["command"][-1])
    helm_hook.run(helm_hook.Namespace(plane.url, "team", token, plane.authority), plan)


def helm(plane, verb, values=None):
    run_hook(plane, values)
    # Given no values, an upgrade would keep the last ones, and so differ from the hook's.
    reset = "--reset-values" if verb == "upgrade" else ""
    return plane.run(f"helm {verb} m k8s {reset} --no-hooks --values -", [values or {}]).stdout


def test_generated_keys_last_through_upgrades_and_give_way_to_listed_ones(plane, kuberay):
    def secrets():
        return [plane.get(f"secret m-{name}")["data"] for name in ("keys", "metrics")]

    assert "m-serve-svc.team:8000" in helm(plane, "install")
    first = secrets()
    helm(plane, "upgrade", {"settings": {"deadline_ms": 1500}})
    assert "deadline_ms: 1500" in plane.get("rayservice m")["spec"]["serveConfigV2"]
    assert secrets() == first
    helm(plane, "upgrade", {"settings": {"keys": [{"name": "bot", "sha256": "a" * 64}]}})
    assert secrets()[0].keys() == {"keys.yaml"}
    helm(plane, "upgrade")  # Helm stops rendering the Secret, as after an older chart.
    assert secrets()[0].keys() == first[0].keys()
    assert secrets()[1] == first[1]


def test_the_hook_gives_a_live_cluster_its_new_bounds_and_keeps_its_count(plane, kuberay):
    service = render()["RayService", "m"]
    spec = service["spec"]["rayClusterConfig"]
    spec["workerGroupSpecs"][1]["replicas"] = 3
    cluster = {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": "live"},
        "spec": spec,
    }
    plane.apply(cluster, service)
    status = json.dumps({"status": {"activeServiceStatus": {"rayClusterName": "live"}}})
    plane.run(
        [
            *[
                "kubectl",
                "patch",
                "rayservice",
                "m",
                "--subresource",
                "status",
                "--type",
                "merge",
                "--patch",
            ],
            status,
        ]
    )
    run_hook(plane, {"settings": {"gateways": 5}, "workers": {"main": {"maxPods": 8}}})
    groups = plane.get("raycluster live")["spec"]["workerGroupSpecs"]
    assert [(g["minReplicas"], g["replicas"], g["maxReplicas"]) for g in groups] == [
        (5, 2, 10),
        (1, 3, 10),
    ]


def test_a_models_commit_is_pinned_when_it_is_first_deployed(plane, kuberay, monkeypatch):
    for commit, model in (("a", "org/one"), ("b", "org/two"), ("c", "org/one")):
        monkeypatch.setattr(helm_hook, "hub_commit", lambda *_, commit=commit: commit)
        run_hook(plane, {"settings": {"model": model}})
    pinned = base64.b64decode(plane.get("secret m-revisions")["data"]["commits"])
    assert json.loads(pinned) == {"org/one@main": "a", "org/two@main": "b"}
