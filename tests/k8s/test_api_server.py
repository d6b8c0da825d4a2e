"""The chart against a real Kubernetes API server. No operator runs, and no pod."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from mercury_serve.deploy.process import free_port
from tests.support.chart import CHART, ROOT, groups_of, render
from tests.support.servers import eventually, loopback_only

CRDS = Path(os.environ.get("KUBERAY_CRDS") or ROOT.parent / "shared" / "kuberay-crds")
INCREMENTAL = {"upgrade": {"strategy": "Incremental", "gatewayClassName": "istio"}}
CASES = {file.name: ({}, [file]) for file in sorted(CHART.glob("values*.yaml"))} | {
    "every option": ({}, [Path(__file__).with_name("every-option.yaml")]),
    "incremental": (INCREMENTAL, []),
    "batch on GPUs": ({}, [CHART / "values-8gpu.yaml", CHART / "values-batch.yaml"]),
}
STRICT = "apply --server-side --dry-run=server --validate=strict --namespace team --filename -"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs kubectl or helm against a server that has a namespace `team`, for restricted pods only."""
    folder = tmp_path_factory.mktemp("kubernetes")
    with loopback_only(), ExitStack() as cleanup:
        data, peers, api = (f"127.0.0.1:{free_port()}" for _ in range(3))
        subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
        (folder / "tokens").write_text("token,admin,1,system:masters\n")
        for command in (
            f"etcd --listen-client-urls http://{data} --advertise-client-urls http://{data} "
            f"--listen-peer-urls http://{peers}",
            f"kube-apiserver --etcd-servers http://{data} --secure-port {api.split(':')[1]} "
            "--bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none "
            "--cert-dir . --token-auth-file tokens --service-cluster-ip-range 10.0.0.0/24 "
            "--service-account-key-file key --service-account-signing-key-file key "
            "--service-account-issuer test --disable-admission-plugins ServiceAccount",
        ):
            log = cleanup.enter_context((folder / f"{command.split()[0]}.log").open("w"))
            server = cleanup.enter_context(
                subprocess.Popen(command.split(), cwd=folder, stderr=log)
            )
            cleanup.callback(server.kill)
        cluster = {"server": f"https://{api}", "certificate-authority": f"{folder}/apiserver.crt"}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": "token"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (folder / "config").write_text(json.dumps(config))
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "KUBECONFIG": folder / "config"}

        def run(command, objects=(), check=True):
            result = subprocess.run(
                command.split(),
                input="\n".join(map(json.dumps, objects)),  # kubectl would check a List itself.
                env=variables,
                cwd=ROOT,
                capture_output=True,
                text=True,
            )
            assert not check or result.returncode == 0, result.stderr
            return result

        eventually(lambda: run("kubectl get --raw /readyz", check=False).returncode == 0, 240)
        run("kubectl create namespace team")
        run("kubectl label namespace team pod-security.kubernetes.io/enforce=restricted")
        yield run


@pytest.fixture(scope="module")
def kuberay(run):
    if not CRDS.is_dir():
        pytest.skip("KubeRay's CRDs are absent; KUBERAY_CRDS names a folder of them")
    for name in ("rayservices", "rayjobs"):
        run(f"kubectl create --filename {CRDS}/ray.io_{name}.yaml")
    eventually(lambda: run("kubectl get rayservices,rayjobs", check=False).returncode == 0)


def pods_of(objects):
    """A CRD checks only the shape of a pod's template, so each is also sent as a pod."""
    for (kind, _), each in objects.items():
        spec = each.get("spec", {})
        cluster = spec.get("rayClusterConfig") or spec.get("rayClusterSpec")
        groups = groups_of(cluster) if cluster else {"job": spec} if kind == "Job" else {}
        for name, group in groups.items():
            metadata = group["template"]["metadata"] | {"name": name}
            yield group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}


@pytest.mark.parametrize("case", CASES)
def test_kubernetes_own_objects_and_every_pod_pass_strict_validation(run, case):
    objects = render(*CASES[case])
    own = [each for each in objects.values() if not each["apiVersion"].startswith("ray.io")]
    sent = [*own, *pods_of(objects)]
    assert run(f"kubectl {STRICT}", sent).stdout.count("serverside-applied") == len(sent) > 2


@pytest.mark.parametrize("case", CASES)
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


def test_an_upgrade_and_a_rollback_keep_the_generated_key(run, kuberay):
    def state():
        get = "kubectl get --namespace team --output jsonpath="
        key = run(get + "{.data.api-key} secret/m-keys").stdout
        return key, run(get + "{.spec.serveConfigV2} rayservice/m").stdout

    assert "m-serve-svc.team:8000" in run("helm install m k8s --namespace team").stdout
    first = state()
    run("helm upgrade m k8s --namespace team --set settings.deadline_ms=1500")
    key, config = state()
    assert key == first[0] != ""
    assert "deadline_ms: 1500" in config
    run("helm rollback m --namespace team")
    assert state() == first
