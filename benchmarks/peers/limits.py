"""This machine's memory bandwidth and int8 arithmetic, which bound any decoder."""

import ctypes
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mercury_engines.backends.native import library

_BYTES = 2**29  # Far more than any cache holds.
_PRODUCTS = 10**10
_REPEATS = 60  # Enough seconds to outlast a busy spell of a shared host.


class MachineLimits(NamedTuple):
    bytes_per_second: float
    products_per_second: float

    def described(self) -> dict[str, str]:
        return {
            "GB read a second": f"{self.bytes_per_second / 1e9:.1f}",
            "billion int8 multiply-adds a second": f"{self.products_per_second / 1e9:.0f}",
        }


def measure_limits(threads: int, folder: Path) -> MachineLimits | None:
    """Returns None where the native kernels cannot be compiled."""
    if not (library.usable_sets() and (compiler := library.find_compiler())):
        return None
    loops, headers = folder.resolve() / "limits.so", Path(library.__file__).with_name("kernels")
    source = Path(__file__).with_suffix(".c")
    flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-I{headers}"]
    subprocess.run([*compiler, *flags, source, "-o", loops], check=True)
    functions = ctypes.CDLL(str(loops))
    shares = np.array_split(np.ones(_BYTES, np.uint8), threads)

    def rate(loop: Callable[..., int], total: int) -> float:
        def run(share: np.ndarray) -> None:
            loop(ctypes.c_void_p(share.ctypes.data), ctypes.c_int64(total // threads))

        seconds = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(_REPEATS):
                started = time.perf_counter()
                list(pool.map(run, shares))
                seconds.append(time.perf_counter() - started)
        return total / min(seconds)  # A limit is the best that the machine ever does.

    return MachineLimits(rate(functions.stream, _BYTES), rate(functions.multiply, _PRODUCTS))
