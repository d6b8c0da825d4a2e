"""This machine's memory bandwidth and int8 arithmetic, and the rates that they allow a model."""

import ctypes
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mercury_engines.backends.native import library
from mercury_engines.models.model import Model

_BYTES = 2**29  # Far more than any cache holds.
_PRODUCTS = 10**10
_REPEATS = 9


def measure_limits(model: Model, threads: int, folder: Path) -> dict[str, float]:
    """Empty where there is no compiler or no AVX2."""
    if not (library.usable_sets() and (compiler := library.find_compiler())):
        return {}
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
        return total / statistics.median(seconds)

    weights = model.count() - model.count("denoiser.")
    bandwidth, products = rate(functions.stream, _BYTES), rate(functions.multiply, _PRODUCTS)
    return {
        "GB read a second": round(bandwidth / 1e9, 1),
        "billion int8 multiply-adds a second": round(products / 1e9),
        "passes a second, by bandwidth": round(bandwidth / weights),
        "positions a second, by arithmetic": round(products / weights),
    }
