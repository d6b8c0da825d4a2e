"""One Kubernetes node with containerd, a kubelet and kube-proxy, inside the namespaces that `run` made."""

import json
import os
import subprocess
from pathlib import Path

from tests.pods.images import PAUSE, STATE
from tests.support.kubernetes import ControlPlane
from tests.support.servers import eventually

ADDRESS = "10.99.0.1"
CGROUPS, CNI_PLUGINS = Path("/sys/fs/cgroup"), Path("/usr/lib/cni")
_SOCKET = "/run/containerd/containerd.sock"
# The kubelet sets these for the whole machine, unless it finds that they have its values already.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_CONTAINERD = f"""
version = 2
root = "{STATE}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{CNI_PLUGINS}", conf_dir = "/run/cni-config"}}
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.98.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": f"unix://{_SOCKET}",
    "volumePluginDir": "/run/volume-plugins",
    "resolvConf": "",  # There is no name server, and a lookup must fail at once.
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": 0,
    "syncFrequency": "10s",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
}
# Two cores cannot grant what the chart's pods request, so the API server lowers that, and nothing else.
_POD_CREATION = {
    "apiGroups": [""],
    "apiVersions": ["v1"],
    "operations": ["CREATE"],
    "resources": ["pods"],
}
_PATCH = (
    '[JSONPatch{op: "replace", path: "/spec/containers/0/resources/requests/cpu", value: "100m"}]'
)
_SMALL_REQUESTS = {
    "MutatingAdmissionPolicy": {
        "matchConstraints": {"resourceRules": [_POD_CREATION]},
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": _PATCH}}],
    },
    "MutatingAdmissionPolicyBinding": {"policyName": "small"},
}


def start_node(folder, cleanup):
    assert os.environ.get("IS_PRIVATE_NODE"), "run these tests with `make test-pods`"
    _isolate(folder)
    flags = (
        "--kubelet-preferred-address-types InternalIP --feature-gates MutatingAdmissionPolicy=true "
        "--runtime-config admissionregistration.k8s.io/v1beta1=true"
    )
    Path("/run/cni-config").mkdir()
    Path("/run/cni-config/pods.conf").write_text(json.dumps(_NETWORK))
    (folder / "containerd.toml").write_text(_CONTAINERD)
    (folder / "kubelet.json").write_text(json.dumps(_KUBELET))
    plane = ControlPlane(folder, cleanup, ADDRESS, flags)
    plane.start("containerd --config containerd.toml")
    eventually(Path(_SOCKET).exists)
    for file in STATE.glob("*.tar"):  # containerd keeps them from one run to the next.
        _run(f"ctr --namespace k8s.io images import {file}")
        file.unlink()
    client = f"--kubeconfig {plane.config}"
    alone = f"{client} --leader-elect=false --secure-port 0"
    plane.start(
        f"kube-controller-manager {alone} --service-account-private-key-file key "
        f"--root-ca-file {plane.authority}"
    )
    plane.start(f"kube-scheduler {alone}")
    plane.start(f"kubelet {client} --config kubelet.json --node-ip {ADDRESS}")
    plane.start(
        f"kube-proxy {client} --oom-score-adj 0 --conntrack-max-per-core 0 "
        "--conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0"
    )
    head = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": "small"}}
    plane.apply(*(head | {"kind": kind, "spec": spec} for kind, spec in _SMALL_REQUESTS.items()))
    eventually(lambda: plane.get("nodes")["items"], 120)
    plane.run("kubectl wait --for=condition=Ready --timeout=120s nodes --all")
    return plane


def _isolate(folder):
    _run("mount --make-rprivate /", "hostname node", "mount -t sysfs sysfs /sys")
    # Mounted afresh, each cgroup hierarchy has the node's own cgroup as its root.
    _run(f"mount -t tmpfs tmpfs {CGROUPS}")
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if controllers := line.split(":")[1]:
            (place := CGROUPS / controllers.removeprefix("name=")).mkdir()
            options = f"none,{controllers}" if "=" in controllers else controllers
            _run(f"mount -t cgroup -o {options} cgroup {place}")
    for index, (name, value) in enumerate(_KERNEL_SETTINGS.items()):
        (copy := folder / f"setting-{index}").write_text(f"{value}\n")
        if Path("/proc/sys", name).exists():
            _run(f"mount --bind {copy} /proc/sys/{name}")
    for place in ("/var/lib", "/var/log"):
        (own := folder / Path(place).name).mkdir()
        _run(f"mount --bind {own} {place}")
    _run("mount -t tmpfs tmpfs /run", "mount --make-rshared /")
    # The only route leads to a link with nothing on its other end.
    _run("ip link set lo up", "ip link add node type veth peer name nowhere")
    _run(f"ip address add {ADDRESS}/24 dev node", "ip link set node up", "ip link set nowhere up")
    _run("ip route add default dev node")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # It belongs to the network namespace.


def _run(*commands):
    for command in commands:
        subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)
