"""Ray nodes on loopback, each started as KubeRay would start one of the chart's pods."""

import os
import shlex
import signal
import sys
import time
from contextlib import suppress
from unittest import mock

import httpx
import psutil

from mercury_engines import MercuryError
from mercury_serve.deploy.environment import configure_private_ray
from mercury_serve.deploy.process import bind
from tests.support.chart import variables
from tests.support.servers import eventually

# The variable that keeps Ray on loopback also makes its command take this for Windows, and add no node.
_RAY = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""
_LEFT_TO_THE_CHART = (
    "RAY_SERVE_ENABLE_HA_PROXY",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S",
)
_PORTS = iter(range(21000, 22000))
_TOKEN = "the-operators-token"


def _spare_port():
    """From below the range that the kernel hands out, where a starting Ray could take it first."""
    for port in _PORTS:
        with suppress(MercuryError), bind("127.0.0.1", port):
            return port
    raise AssertionError("no port is free")


class Pods:
    def __init__(self, folder):
        self.keys_file, self.port = folder / "keys.yaml", _spare_port()
        self._folder, self._running, self._address = folder, [], f"127.0.0.1:{_spare_port()}"
        with mock.patch.dict(os.environ):
            configure_private_ray(folder)
            self._variables = {k: v for k, v in os.environ.items() if k not in _LEFT_TO_THE_CHART}
        self._variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
        self._kubelet = httpx.Client(trust_env=False)
        self.dashboard = httpx.Client(
            base_url=f"http://127.0.0.1:{_spare_port()}",
            headers={"authorization": f"Bearer {_TOKEN}"},
            timeout=120,
            trust_env=False,
        )

    def environment(self, group):
        mounted = {"/cache": self._folder / "cache", "/etc/mercury/keys.yaml": self.keys_file}
        return self._variables | {k: str(mounted.get(v, v)) for k, v in variables(group).items()}

    def start(self, group):
        """Returns the pod's first process, once its readiness probe would pass."""
        agent, port = _spare_port(), self._address.rpartition(":")[2]
        flags = [f"--dashboard-agent-listen-port={agent}", "--block"]
        if "groupName" in group:
            flags += [f"--address={self._address}"]
        else:
            flags += [
                "--head",
                f"--port={port}",
                f"--dashboard-port={self.dashboard.base_url.port}",
            ]
        # The nodes share one address, so Ray's fixed ranges of ports would collide.
        flags += ["--min-worker-port=0", "--max-worker-port=0"]
        for name, value in group["rayStartParams"].items():
            flags += shlex.split(f"--{name}={value}")
        pod = psutil.Popen(
            [sys.executable, "-c", _RAY, "start", *flags],
            env=self.environment(group),
            start_new_session=True,
        )
        self._running.append(pod)

        def is_ready():
            time.sleep(0.5)
            assert pod.poll() is None, "the node ended while starting"
            with suppress(httpx.TransportError):
                probe = self._kubelet.get(f"http://127.0.0.1:{agent}/api/healthz")
                return probe.is_success or print(probe.text)

        eventually(is_ready, 120)
        return pod

    def kill(self, pod):
        """With no warning, as when a machine is lost."""
        with suppress(psutil.NoSuchProcess):
            family = [pod, *pod.children(recursive=True)]
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
        pod.wait()

    def close(self):
        for pod in reversed(self._running):
            self.kill(pod)

    def apply(self, config):
        """As the operator does. There can be only one proxy on one address."""
        local = {"host": "127.0.0.1", "port": self.port}
        body = config | {"proxy_location": "HeadOnly", "http_options": local}
        response = self.dashboard.put("/api/serve/applications/", json=body)
        assert response.is_success, response.text

    def application(self):
        return self.dashboard.get("/api/serve/applications/").json()["applications"].get("mercury")

    def replicas(self, deployment):
        """The process ids of those that run."""
        replicas = self.application()["deployments"][deployment]["replicas"]
        return {replica["pid"] for replica in replicas if replica["state"] == "RUNNING"}
