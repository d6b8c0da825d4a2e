"""The chart's objects against a real Kubernetes API server's validation."""

import pytest

from tests.support.chart import CHART, EVERY_OPTION, VALUES_FILES, groups_of, render

INCREMENTAL = {"upgrade": {"strategy": "Incremental", "gatewayClassName": "istio"}}
CASES = {file.name: ({}, [file]) for file in VALUES_FILES} | {
    "every option": ({}, [EVERY_OPTION]),
    "standalone": ({"mode": "standalone", "secrets": {"tls": "tls"}}, []),
    "standalone on GPUs": ({"mode": "standalone"}, [CHART / "values-8gpu.yaml"]),
    "incremental": (INCREMENTAL, []),
    "batch on GPUs": ({}, [CHART / "values-8gpu.yaml", CHART / "values-batch.yaml"]),
}
STRICT = "apply --server-side --dry-run=server --validate=strict --namespace team --filename -"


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
def test_kubernetes_own_objects_and_every_pod_pass_strict_validation(plane, case):
    objects = render(*CASES[case])
    own = [each for each in objects.values() if not each["apiVersion"].startswith("ray.io")]
    sent = [*own, *pods_of(objects)]
    assert plane.run(f"kubectl {STRICT}", sent).stdout.count("serverside-applied") == len(sent) > 2


@pytest.mark.parametrize("case", [name for name in CASES if "standalone" not in name])
def test_kuberays_objects_pass_strict_validation(plane, case):
    sent = [each for each in render(*CASES[case]).values() if each["kind"].startswith("Ray")]
    assert plane.run(f"kubectl {STRICT}", sent).stdout.count("serverside-applied") == 1


def test_the_server_refuses_a_misspelt_field_and_a_pod_that_is_root(plane):
    objects = render()
    service, pod = objects["RayService", "m"], next(pods_of(objects))
    service["spec"]["serveConfig2"] = ""
    pod["spec"]["securityContext"]["runAsUser"] = 0
    refusals = plane.run(f"kubectl {STRICT}", [service, pod], check=False).stderr
    assert "serveConfig2" in refusals
    assert "runAsUser=0" in refusals
