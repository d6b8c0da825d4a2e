"""The cores and memory that this process may use, allowing for the limits of its cgroups, v1 or v2."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The entries of `memory.stat`, in v2 and then in v1, that count memory which no file can take back.
_HELD = ("anon", "shmem", "total_rss", "total_shmem")


def usable_cores() -> int:
    """Returns the number of cores that this process may use, allowing for a container's CPU quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        fields = _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        with suppress(ValueError):  # No quota is "max" in v2, and -1 in v1.
            quota, period = map(int, fields)
            cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores


def usable_memory() -> int:
    """Returns this machine's memory in bytes, or the container's limit if that is lower."""
    return min(limit for limit, _ in _memory_limits())


def used_memory() -> int:
    """Returns the bytes of `usable_memory` that are taken, by all processes and by this one's mapped files."""
    limits, own = list(_memory_limits()), psutil.Process().memory_info()
    spare = min(limit - held for limit, held in limits)
    return min(limit for limit, _ in limits) - spare + int(getattr(own, "shared", 0))


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yields each limit on this process's memory, and the bytes that are held under it."""
    machine = psutil.virtual_memory()
    yield machine.total, max(0, machine.total - machine.available - psutil.swap_memory().free)
    for group in _cgroups("memory"):
        words = _words(group, "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        limits = [int(word) for word in _words(group, *_MEMORY_LIMITS) if word.isdigit()]
        if inherited := stat.get("hierarchical_memory_limit"):  # From groups that are not mounted.
            limits.append(inherited)
        if limits:
            yield min(limits), sum(stat.get(name, 0) for name in _HELD)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups, and of those that contain them."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    paths = {
        name: path
        for _, names, path in (line.split(":", 2) for line in lines)
        for name in names.split(",")
    }
    for name in (controller, ""):  # v2 names no controller.
        root, parts = _CGROUPS / name, PurePosixPath(paths.get(name, "/")).parts[1:]
        # A container may mount only its own group, while the path still starts at the host's root.
        while parts and not root.joinpath(*parts).is_dir():
            parts = parts[1:]
        yield from (root.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _words(folder: Path, *names: str) -> list[str]:
    """Returns the words of those of the files that can be read."""
    words: list[str] = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_text().split()
    return words
