"""A Kubernetes control plane of real programs, with kubectl and helm to call it."""

import json
import os
import ssl
import subprocess

import httpx

from mercury_serve.deploy.process import free_port
from tests.support.chart import ROOT
from tests.support.servers import eventually

KUBERAY = ROOT / ".venv" / "kuberay"  # `make kuberay` fills it.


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
        self._write_config(self.config, "token")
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

    def _write_config(self, path, token):
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        context = {"cluster": "c", "user": "u", "namespace": "team"}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": context}],
            "current-context": "x",
        }
        path.write_text(json.dumps(config))

    def start(self, command):
        """Runs a server until the end, with its log in the folder."""
        name = os.path.basename(command.split()[0])
        log = self._cleanup.enter_context((self.folder / f"{name}.log").open("w"))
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

    def token_of(self, account):
        path = f"/api/v1/namespaces/team/serviceaccounts/{account}/token"
        return self._http.post(path, json={"spec": {}}).raise_for_status().json()["status"]["token"]

    def patch(self, path, changes):
        media_type = {"content-type": "application/merge-patch+json"}
        self._http.patch(path, json=changes, headers=media_type).raise_for_status()

    def apply(self, *objects):
        self.run("kubectl apply --server-side --force-conflicts --filename -", objects)

    def add_kuberay_crds(self):
        for name in ("rayservices", "rayjobs", "rayclusters"):
            self.run(f"kubectl create --filename {KUBERAY}/config/crd/bases/ray.io_{name}.yaml")
        kinds = "kubectl get rayservices,rayjobs,rayclusters"
        eventually(lambda: self.run(kinds, check=False).returncode == 0)

    def start_kuberay(self):
        """Runs the real operator, with only the rights of its own role."""
        name = "kuberay-operator"
        self.run(f"kubectl create --filename {KUBERAY}/config/rbac/role.yaml")
        self.run(f"kubectl create serviceaccount {name}")
        self.run(
            f"kubectl create clusterrolebinding {name} --clusterrole {name} --serviceaccount team:{name}"
        )
        self._write_config(self.folder / name, self.token_of(name))
        self.start(
            f"{KUBERAY}/ray-operator --kubeconfig {name} --enable-leader-election=false "
            "--metrics-addr 0 --health-probe-bind-address 0"
        )
