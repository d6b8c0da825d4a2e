"""One interface to NVIDIA's two compilers: `tensorrt` for the local GPU, and `tensorrt_rtx` for RTX cards."""

import importlib
import re
from collections import deque
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from typing import Any

from mercury_engines.devices import AMPERE, Gpu
from mercury_engines.errors import MercuryError

DATA_CENTRE, RTX = "tensorrt", "tensorrt_rtx"
_LOG_LINES = 10000


@dataclass(frozen=True)
class Library:
    """An installed compiler, and the compute capability (such as `sm89`) that it compiles for."""

    name: str
    target: str
    gpu_name: str | None
    """Set only for `tensorrt`, which picks its kernels by timing them on one model of GPU."""

    @property
    def api(self) -> Any:
        return _imported(self.name)

    @property
    def version(self) -> str:
        """The version, followed by the CUDA release if the library was installed as a wheel."""
        wheels = (d.name.lower().replace("-", "_") for d in metadata.distributions())
        cuda = {found[1] for name in wheels if (found := re.match(rf"{self.name}_(cu\d+)", name))}
        return "+".join([self.api.__version__, *sorted(cuda)])

    @property
    def logger(self) -> Any:
        """The TensorRT logger, whose `lines` are pairs of a severity's name and a message."""
        return _logger(self.name)

    def check(self, result: Any, action: str) -> Any:
        """Returns `result`. TensorRT fails by returning False or None, so those raise its logged cause."""
        if result is not False and result is not None:
            return result
        errors = [text for severity, text in self.logger.lines if severity.endswith("ERROR")]
        self.logger.lines.clear()
        cause = f": {' '.join(errors[0].split())[:400]}" if errors else ""
        raise MercuryError(f"TensorRT could not {action}{cause}")


def installed() -> list[str]:
    return [name for name in (DATA_CENTRE, RTX) if util.find_spec(name)]


def find_library(target: str | None, gpu: Gpu | None) -> Library:
    """Returns the compiler for `target`, which defaults to the compute capability of `gpu`."""
    if target is not None:
        if not (digits := re.fullmatch(r"sm_?(\d{2,3})", target.lower())):
            raise MercuryError(
                f"the target must be a compute capability such as sm89, not {target!r}"
            )
        target = f"sm{digits[1]}"
    elif gpu is None:
        raise MercuryError(
            "back end tensorrt needs a CUDA device, and there is none; "
            "`mercury build --target sm89` compiles for another machine"
        )
    else:
        target = gpu.target
    if int(target[2:]) < AMPERE:
        raise MercuryError(
            f"back end tensorrt needs sm{AMPERE} or later, not {target}; use back end torch"
        )
    names = installed()
    if not names:
        raise MercuryError("TensorRT is not installed; add the extra `tensorrt` or `tensorrt-rtx`")
    if DATA_CENTRE in names and gpu and gpu.target == target:
        return Library(DATA_CENTRE, target, gpu.name)
    if RTX not in names:
        raise MercuryError(
            f"tensorrt compiles only for the GPU at hand, and there is no {target} here; "
            "build on such a machine, or for an RTX card add the extra `tensorrt-rtx`"
        )
    known = map(str.lower, _imported(RTX).ComputeCapability.__members__)
    offered = [name for name in known if name.startswith("sm") and int(name[2:]) >= AMPERE]
    if target not in offered:
        raise MercuryError(
            f"TensorRT for RTX cannot compile for {target}, only for {', '.join(offered)}; "
            "for a data-centre GPU, build on one with the extra `tensorrt`"
        )
    return Library(RTX, target, None)


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise MercuryError(f"{name} is installed but does not load: {error}") from error


@cache
def _logger(name: str) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the process."""
    base = _imported(name).ILogger

    class Recorder(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.lines: deque[tuple[str, str]] = deque(maxlen=_LOG_LINES)

        def log(self, severity: Any, message: str) -> None:
            if severity.name != "VERBOSE":
                self.lines.append((severity.name, message))

    return Recorder()
