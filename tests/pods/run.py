"""`make test-pods`: builds the image, and runs this folder's tests on a node that is cut off from the machine.

The node has its own network, mount, process, host-name and cgroup namespaces, and ends with this command.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from mercury_engines.models.sources.source import DEFAULT_MODEL, locate
from tests.pods.images import build_images
from tests.pods.node import CGROUPS, CNI_PLUGINS

_PROGRAMS = "buildah containerd ctr debootstrap gcc ip iptables kubelet runc unshare"
_PACKAGES = "buildah containerd containernetworking-plugins debootstrap gcc iproute2 iptables runc"
_UNSHARE = "unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc"


def obstacle():
    if sys.platform != "linux" or os.geteuid():
        return "it needs root on Linux"
    missing = [name for name in _PROGRAMS.split() if not shutil.which(name)]
    if missing or not CNI_PLUGINS.is_dir():
        return f"{', '.join(missing) or CNI_PLUGINS} is missing; apt-get install {_PACKAGES}"
    if not (CGROUPS / "memory").is_dir():
        return "it needs cgroup v1; boot with systemd.unified_cgroup_hierarchy=0"
    trial = subprocess.run([*_UNSHARE.split(), "true"], capture_output=True, text=True)
    return trial.stderr.strip() or None


@contextmanager
def own_cgroups():
    """Yields a new cgroup below this process's own, in every hierarchy."""
    made = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers:
            parent = CGROUPS / controllers.removeprefix("name=") / path.lstrip("/")
            (group := parent / f"mercury-pods-{os.getpid()}").mkdir()
            made.append(group)
            for name in ("cpuset.cpus", "cpuset.mems") * ("cpuset" in controllers):
                (group / name).write_text((parent / name).read_text())
    try:
        yield made
    finally:
        for _ in range(100):  # The node's processes take a moment to end.
            for folder, _, _ in (each for group in made for each in os.walk(group, topdown=False)):
                with suppress(OSError):
                    os.rmdir(folder)
            time.sleep(0.2 * any(group.exists() for group in made))


def main():
    if reason := obstacle():
        sys.exit(f"This machine cannot run pods: {reason}.")
    locate(DEFAULT_MODEL)  # The node has no route out, so a stand-in hub serves it from the cache.
    build_images()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with own_cgroups() as groups:

        def join():
            for group in groups:
                (group / "cgroup.procs").write_text("0")

        tests = [sys.executable, "-m", "pytest", "--confcutdir", "tests/pods", "tests/pods", "-s"]
        # The shell is the namespace's first process, which must reap the containers' orphans.
        command = [*_UNSHARE.split(), "bash", "-c", '"$@"; exit', "-", *tests, *sys.argv[1:]]
        environment = os.environ | {"IS_PRIVATE_NODE": "1"}
        return subprocess.run(command, preexec_fn=join, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
