"""Compiles the C kernels for this processor, caches the shared library, and loads it."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from mercury_engines.backends.builds import cache_root, require_writable_cache
from mercury_engines.checksums import is_intact, warn_of_rebuild, write_checksums
from mercury_engines.errors import MercuryError
from mercury_engines.files import replacing
from mercury_engines.machine import usable_cores

_SOURCES = Path(__file__).with_name("kernels")
# Contraction into FMAs is off, so that a sum rounds the same in every copy that the compiler makes of a loop.
_FLAGS = (
    "-O2 -ftree-vectorize -fno-math-errno -ffp-contract=off "
    "-std=gnu11 -shared -fPIC -pthread -fvisibility=hidden"
)
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_REQUEST_AMX = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class InstructionSet(NamedTuple):
    """The CPU features that a build of the kernels needs, as Linux names them, and its compiler flags."""

    features: Sequence[str]
    flags: Sequence[str]


def _x86(*features: str) -> InstructionSet:
    flags = (f"-m{name}".replace("amx_", "amx-").replace("_", "") for name in features)
    return InstructionSet(features, list(flags))


INSTRUCTION_SETS = {
    "amx": _x86(*_AVX512, "avx512_vnni", "amx_tile", "amx_int8"),
    "avx512-vnni": _x86(*_AVX512, "avx512_vnni"),
    "avx512": _x86(*_AVX512),
    "avx2-vnni": _x86(*_AVX2, "avx_vnni"),
    "avx2": _x86(*_AVX2),
    "arm-i8mm": InstructionSet(["asimddp", "i8mm"], ["-march=armv8.2-a+dotprod+i8mm"]),
    "arm-dotprod": InstructionSet(["asimddp"], ["-march=armv8.2-a+dotprod"]),
}
"""For each architecture, the fastest set is first."""
_SIGNATURES = {
    "open": (c_void_p, c_int64),
    "close": (None, c_void_p),
    "commit": (None, c_void_p, c_void_p, c_void_p, c_void_p, c_int64),
    "run": (c_int, c_void_p, c_void_p, c_int64, c_void_p, c_int64, c_double, c_void_p),
}


class Kernels(NamedTuple):
    """The loaded shared library, and the instruction set that it was compiled for."""

    instruction_set: str
    functions: ctypes.CDLL


@cache
def usable_sets() -> list[str]:
    try:
        features = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return []
    return [name for name, each in INSTRUCTION_SETS.items() if features.issuperset(each.features)]


def find_compiler() -> list[str] | None:
    chosen = os.environ.get("CC")
    commands = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in commands if command and shutil.which(command[0])), None)


def load_kernels(cache_dir: Path | None) -> Kernels:
    """Loads the fastest kernels that this processor can run and that are cached or can be compiled."""
    failure = MercuryError("the processor has neither AVX2 nor Arm's dot-product instructions")
    for name in usable_sets():
        try:
            return load_set(name, cache_dir)
        except MercuryError as error:
            failure = error
    raise failure


def load_set(name: str, cache_dir: Path | None) -> Kernels:
    if name == "amx" and ctypes.CDLL(None).syscall(*map(c_int64, _REQUEST_AMX)):
        raise MercuryError("the operating system does not allow AMX")
    path = _compiled(name, cache_dir)
    try:
        functions = _loaded(path.read_bytes())
    except OSError as error:
        raise MercuryError(f"its kernels cannot be loaded: {error}") from error
    for function, (result, *arguments) in _SIGNATURES.items():
        found = getattr(functions, f"mercury_{function}")
        found.restype, found.argtypes = result, arguments
    return Kernels(name, functions)


@cache
def _loaded(library: bytes) -> ctypes.CDLL:
    """Loads a copy in memory. The loader maps a file, and writing to that would change running code."""
    # Some builds of Python lack `os.memfd_create`. The file stays open, to keep its name unique.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"mercury-kernels", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(library)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def compile_all(cache_dir: Path | None) -> None:
    """Compiles every instruction set that the compiler knows, for a cache that other machines will use."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        for name in INSTRUCTION_SETS:
            pool.submit(_compiled, name, cache_dir)


def _compiled(name: str, cache_dir: Path | None) -> Path:
    path = cache_root(cache_dir) / "native" / f"kernels-{name}-{_source_digest()}.so"
    if is_intact(manifest := path.with_suffix(".json")):
        return path
    if (compiler := find_compiler()) is None:
        raise MercuryError("there is no C compiler; install gcc or clang, or set CC")
    require_writable_cache(path.parent)
    with FileLock(path.with_suffix(".lock")):
        if not is_intact(manifest):
            warn_of_rebuild(path)
            with replacing(path) as scratch:
                compile_kernels([*compiler, *INSTRUCTION_SETS[name].flags], scratch)
            write_checksums(manifest, [path])
    return path


def compile_kernels(compiler: Sequence[str], output: Path) -> None:
    """`compiler` is the command with the flags of one instruction set."""
    sources = map(str, sorted(_SOURCES.glob("*.c")))
    command = [*compiler, *_FLAGS.split(), *sources, "-lm", "-o", str(output)]
    done = subprocess.run(command, capture_output=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise MercuryError(f"{compiler[0]} could not compile its kernels: {cause}")


@cache
def _source_digest() -> str:
    texts = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    return hashlib.sha256(b"".join([_FLAGS.encode(), *texts])).hexdigest()[:16]
