"""A Kubernetes control plane of real programs, with kubectl and helm to call it."""

import json
import os
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest

from mercury_serve.deploy.process import free_port
from tests.support.chart import ROOT
from tests.support.servers import eventually

CRDS = Path(os.environ.get("KUBERAY_CRDS") or ROOT.parent / "shared" / "kuberay-crds")


class ControlPlane:
    """Starts etcd and an API server, with a namespace `team` that admits only restricted pods."""

    def __init__(self, folder, cleanup, address="127.0.0.1", flags=""):
        self.folder, self._cleanup, self.config = folder, cleanup, folder / "config"
        data, peers, port = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}", free_port()
        self.url, self.authority = f"https://{address}:{port}", folder / "apiserver.crt"
        subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
        (folder / "tokens").write_text("token,admin,1,system:masters\n")
        self.start(
            f"etcd --listen-client-urls http://{data} --advertise-client-urls http://{data} "
            f"--listen-peer-urls http://{peers} --unsafe-no-fsync"
        )
        self.start(
            f"kube-apiserver --etcd-servers http://{data} --secure-port {port} --bind-address {address} "
            f"--advertise-address {address} --cert-dir . --token-auth-file tokens --authorization-mode RBAC "
            "--service-cluster-ip-range 10.96.0.0/24 --service-account-key-file key "
            f"--service-account-signing-key-file key --service-account-issuer test {flags}"
        )
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        context = {"cluster": "c", "user": "u", "namespace": "team"}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": "token"}}],
            "contexts": [{"name": "x", "context": context}],
            "current-context": "x",
        }
        self.config.write_text(json.dumps(config))
        eventually(lambda: self.run("kubectl get --raw /readyz", check=False).returncode == 0, 240)
        tls, token = (
            ssl.create_default_context(cafile=self.authority),
            {"authorization": "Bearer token"},
        )
        self._http = httpx.Client(
            base_url=self.url, verify=tls, headers=token, timeout=60, trust_env=False
        )
        self.run("kubectl create namespace team")
        self.run("kubectl label namespace team pod-security.kubernetes.io/enforce=restricted")

    def start(self, command):
        """Runs a server until the end, with its log in the folder."""
        log = self._cleanup.enter_context((self.folder / f"{command.split()[0]}.log").open("w"))
        server = subprocess.Popen(command.split(), cwd=self.folder, stdout=log, stderr=log)
        self._cleanup.enter_context(server)
        self._cleanup.callback(server.kill)

    def run(self, command, objects=(), check=True):
        result = subprocess.run(
            command.split() if isinstance(command, str) else command,
            input="\n".join(map(json.dumps, objects)),  # kubectl would check a List itself.
            env={"PATH": os.environ["PATH"], "HOME": self.folder, "KUBECONFIG": self.config},
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    def get(self, what):
        return json.loads(self.run(f"kubectl get --output json {what}").stdout)

    def listed(self, kind, group="api/v1"):
        """Like `get`, but cheap enough to poll."""
        return self._http.get(f"/{group}/namespaces/team/{kind}").raise_for_status().json()["items"]

    def apply(self, *objects):
        self.run("kubectl apply --server-side --force-conflicts --filename -", objects)

    def add_kuberay_crds(self):
        if not CRDS.is_dir():
            pytest.skip("KubeRay's CRDs are absent; KUBERAY_CRDS names a folder of them")
        for name in ("rayservices", "rayjobs", "rayclusters"):
            self.run(f"kubectl apply --server-side --filename {CRDS}/ray.io_{name}.yaml")
        kinds = "kubectl get rayservices,rayjobs,rayclusters"
        eventually(lambda: self.run(kinds, check=False).returncode == 0)
