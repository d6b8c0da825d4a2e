"""How many threads to compute with."""

import os
from pathlib import Path


def usable_cores() -> int:
    """Cores that this process may use, counting a container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):  # No such file, or the quota is "max".
        return cores
