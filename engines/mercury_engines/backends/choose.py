"""Picks a back end and a precision for this machine, says why, and opens it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from mercury_engines.backends.base import Backend
from mercury_engines.backends.onnx.cache import build
from mercury_engines.backends.placement import place_layers
from mercury_engines.backends.torch_backend import TorchBackend
from mercury_engines.errors import MercuryError
from mercury_engines.machine import usable_cores, usable_memory
from mercury_engines.models.model import Model
from mercury_engines.progress import Progress

PRECISIONS = {"onnxruntime": ("int8", "fp32"), "torch": ("fp32", "bf16")}
"""What each back end can run. Anything else is refused at load."""
_CACHE_BYTES = 384 * 2**20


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


def default_cache_tokens(
    model: Model, choice: Choice, context: int, max_sequences: int
) -> tuple[int, int | None]:
    """The cache's size, and on a CPU how much of it finished prompts may keep in memory.

    The size is one whole context at least, and never more than the batch could use.
    """
    affordable = _CACHE_BYTES // (model.config.cache_width * choice.dtype.itemsize)
    size = max(context, min(affordable, context * max_sequences))
    return size, None if choice.gpus else size // 2


def require_memory(model: Model, choice: Choice, cache_tokens: int) -> None:
    """Refuse a model that the CPU's memory cannot hold, rather than be killed while loading it."""
    weights = model.count() * (1 if choice.precision == "int8" else choice.dtype.itemsize)
    cache = cache_tokens * model.config.cache_width * choice.dtype.itemsize
    if not choice.gpus and weights + cache > (memory := usable_memory()):
        smaller = "a smaller model" if choice.precision == "int8" else "precision int8"
        way_out = (
            "lower max_model_len or kv_cache_tokens"
            if weights < memory
            else f"use {smaller} or a larger machine"
        )
        raise MercuryError(
            f"the model needs {weights / 1e9:.1f} GB in {choice.precision} and its cache {cache / 1e9:.1f} GB, "
            f"but this machine has {memory / 1e9:.1f} GB; {way_out}"
        )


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
