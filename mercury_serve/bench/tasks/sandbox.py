"""Runs generated code in a process that can only compute and read the standard library.

This file is also that process's script, so it must not import any Mercury package at module level.
"""

import ctypes
import errno
import os
import resource
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress

SECONDS = 10
_MEMORY_BYTES = 2**30
# Exit statuses. They are unusual, so that code which happens to exit early is not counted as passing.
_PASSED, _FAILED, _UNCONFINED = 71, 72, 73
_ALLOW, _REFUSE, _MASKED_EQUAL = 0x7FFF0000, 0x00050000 | errno.EPERM, 7  # As in seccomp.h.
_NEW_RULES, _ADD_RULE, _RESTRICT = 444, 445, 446  # Landlock's system calls on any architecture.
_BENEATH, _READ_FILE, _LIST_FOLDER, _NO_NEW_PRIVILEGES = 1, 1 << 2, 1 << 3, 38
_LINKED = "_hashlib zlib binascii _bz2 _lzma _decimal _sqlite3 _uuid pyexpat"
# Every other system call is refused: sockets, new processes and threads, signals, and changing files.
_ALLOWED_CALLS = (
    "read pread64 write close lseek fstat stat lstat newfstatat statx getdents64 readlink readlinkat "
    "getcwd mmap munmap mremap mprotect madvise brk futex rt_sigaction rt_sigprocmask rt_sigreturn "
    "sigaltstack clock_gettime clock_nanosleep getrandom getpid gettid exit exit_group"
)


def passes(program: str) -> bool:
    """Returns whether the program runs to its end, within the time limit and without an exception."""
    return _status(program) == _PASSED


def require_working() -> None:
    from mercury_engines import MercuryError

    if not passes(""):
        raise MercuryError(
            "generated code cannot be confined here, so none is run; --run-code "
            "needs libseccomp, and Linux 5.13 or later with Landlock"
        )


def _status(program: str) -> int | None:
    try:
        with tempfile.TemporaryDirectory() as empty:
            return subprocess.run(
                [sys.executable, "-I", "-S", "-B", __file__],
                input=program.encode(errors="replace"),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=empty,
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


def _hide_files() -> None:
    """Uses Landlock to hide every file but the standard library and the empty working folder."""
    # Under `-I -S`, `sys.path` holds only the standard library.
    folders = list(filter(os.path.isdir, sys.path))
    places = [os.path.join(folder, name) for folder in folders for name in os.listdir(folder)]
    # Import these extensions now: they may link to shared libraries that are about to be hidden.
    for name in _LINKED.split():
        with suppress(ImportError):
            __import__(name)
    libc = ctypes.CDLL(None)
    rules = libc.syscall(_NEW_RULES, struct.pack("Q", _READ_FILE | _LIST_FOLDER), 8, 0)

    def allow(path: str, rights: int) -> None:
        handle = os.open(path, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, _BENEATH, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)

    for folder in (".", *folders):
        allow(folder, _LIST_FOLDER)
    for place in places:
        if os.path.exists(place) and not place.endswith("-packages"):
            allow(place, _READ_FILE)
    if libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or libc.syscall(_RESTRICT, rules, 0):
        raise OSError("Landlock is not there")
    os.close(rules)


def _confine() -> None:
    seccomp = ctypes.CDLL("libseccomp.so.2")
    _hide_files()
    limits = {"CPU": SECONDS, "AS": _MEMORY_BYTES, "FSIZE": 0, "CORE": 0, "NOFILE": 32}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_REFUSE))

    def allow(call: str, *conditions: _Condition) -> None:
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        listed = (_Condition * len(conditions))(*conditions)
        seccomp.seccomp_rule_add_array(rules, _ALLOW, number, len(conditions), listed)

    for call in _ALLOWED_CALLS.split():
        allow(call)
    write_flags = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
    allow("openat", _Condition(2, _MASKED_EQUAL, write_flags, os.O_RDONLY))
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
