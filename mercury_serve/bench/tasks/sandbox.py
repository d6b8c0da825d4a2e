"""Runs a model's code in a process that can only compute and read files.

This file is also that process's script, so it imports nothing of ours at its top.
"""

import ctypes
import errno
import os
import resource
import subprocess
import sys

SECONDS = 10
_MEMORY_BYTES = 2**30
# No exit that the code makes in passing gives the first.
_PASSED, _FAILED, _UNCONFINED = 71, 72, 73
_ALLOW, _REFUSE, _MASKED_EQUAL = 0x7FFF0000, 0x00050000 | errno.EPERM, 7  # As in seccomp.h.
# Every other system call is refused: sockets, new processes and threads, signals, and changing files.
_HARMLESS = (
    "read pread64 write close lseek fstat stat lstat newfstatat statx getdents64 readlink readlinkat "
    "getcwd mmap munmap mremap mprotect madvise brk futex rt_sigaction rt_sigprocmask rt_sigreturn "
    "sigaltstack clock_gettime clock_nanosleep getrandom getpid gettid exit exit_group"
)


def passes(program: str) -> bool:
    """Whether it runs to its end, in time and without an exception."""
    return _status(program) == _PASSED


def require_working() -> None:
    from mercury_engines import MercuryError

    if not passes(""):
        raise MercuryError(
            "generated code cannot be confined here, so none is run; --run-code needs Linux with libseccomp"
        )


def _status(program: str) -> int | None:
    try:
        return subprocess.run(
            [sys.executable, "-I", "-S", "-B", __file__],
            input=program.encode(errors="replace"),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            timeout=SECONDS,
        ).returncode
    except subprocess.TimeoutExpired:
        return None


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def _confine() -> None:
    limits = {"CPU": SECONDS, "AS": _MEMORY_BYTES, "FSIZE": 0, "CORE": 0, "NOFILE": 32}
    for name, most in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_REFUSE))

    def allow(call: str, *conditions: _Condition) -> None:
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        listed = (_Condition * len(conditions))(*conditions)
        seccomp.seccomp_rule_add_array(rules, _ALLOW, number, len(conditions), listed)

    for call in _HARMLESS.split():
        allow(call)
    allow(
        "openat", _Condition(2, _MASKED_EQUAL, os.O_ACCMODE | os.O_CREAT | os.O_TRUNC, os.O_RDONLY)
    )
    if seccomp.seccomp_load(rules):
        raise OSError("the filter was refused")


def _run(source: bytes) -> int:
    try:
        _confine()
    except (OSError, ValueError):
        return _UNCONFINED
    try:
        exec(compile(source, "answer", "exec"), {"__name__": "answer"})
    except BaseException:
        return _FAILED
    return _PASSED


if __name__ == "__main__":
    os._exit(_run(sys.stdin.buffer.read()))
