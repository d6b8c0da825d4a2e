"""Picks a back end and a precision for this machine, says why, and opens it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from mercury_engines.backends.base import Backend
from mercury_engines.backends.onnx.cache import build
from mercury_engines.backends.placement import place_layers
from mercury_engines.backends.torch_backend import TorchBackend
from mercury_engines.cores import usable_cores
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress

PRECISIONS = {"onnxruntime": ("int8", "fp32"), "torch": ("fp32", "bf16")}
"""What each back end can run. Anything else is refused at load."""


@dataclass(frozen=True)
class Choice:
    backend: str
    precision: str
    reason: str
    gpus: int = 0

    @property
    def dtype(self) -> torch.dtype:
        """Of activations, keys and values."""
        return torch.bfloat16 if self.precision == "bf16" else torch.float32


def choose(backend: str, precision: str) -> Choice:
    gpus = torch.cuda.device_count()
    reason = "it was asked for"
    if backend == "auto":
        if gpus and precision != "int8":
            backend, reason = "torch", "a CUDA device is present"
        elif precision in ("bf16", "int8"):
            backend = "torch" if precision == "bf16" else "onnxruntime"
            reason = f"it alone runs {precision}"
        else:
            backend, reason = (
                "onnxruntime",
                "there is no CUDA device, and it is the fastest on a CPU",
            )
    if backend not in PRECISIONS:
        raise MercuryError(
            f"back end {backend!r} is not available in this release; use {' or '.join(PRECISIONS)}"
        )
    gpus = gpus if backend == "torch" else 0
    if precision == "auto":
        precision = "bf16" if gpus else PRECISIONS[backend][0]
    if precision not in PRECISIONS[backend]:
        raise MercuryError(
            f"{backend} cannot run precision {precision!r}; use {' or '.join(PRECISIONS[backend])}"
        )
    return Choice(backend, precision, reason, gpus)


def open_backend(
    model: Model,
    choice: Choice,
    *,
    num_pages: int,
    page_size: int,
    threads: int | None,
    cache_dir: Path | None,
    progress: Progress,
) -> Backend:
    if choice.backend == "torch":
        free: Sequence[int] = [torch.cuda.mem_get_info(index)[0] for index in range(choice.gpus)]
        devices = place_layers(model, choice.dtype, num_pages * page_size, free)
        return TorchBackend(model, num_pages, page_size, choice.dtype, devices)
    from mercury_engines.backends.onnx.backend import OnnxRuntimeBackend  # Optional beside torch.

    folder = build(model, choice.precision, cache_dir, progress)
    return OnnxRuntimeBackend(model, num_pages, page_size, folder, threads or usable_cores())
