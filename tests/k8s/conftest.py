from contextlib import ExitStack

import pytest

from tests.support.kubernetes import ControlPlane
from tests.support.servers import loopback_only

NVIDIA_RUNTIME = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """An API server with KubeRay's CRDs. It has no node, so no pod ever starts."""
    flags = "--endpoint-reconciler-type none --disable-admission-plugins ServiceAccount"
    with loopback_only(), ExitStack() as cleanup:
        plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"), cleanup, flags=flags)
        plane.apply(NVIDIA_RUNTIME)
        plane.add_kuberay_crds()
        yield plane
