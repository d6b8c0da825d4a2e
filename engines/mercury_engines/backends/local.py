"""Opens the torch back end in this process, for a whole model or one shard of it."""

from typing import Any

from mercury_engines.backends import memory
from mercury_engines.backends.cuda.devices import Gpu
from mercury_engines.backends.pool import CPU
from mercury_engines.backends.setup import Choice, Setup
from mercury_engines.backends.torch_backend import TorchBackend, Wrap
from mercury_engines.models.model import Model


def affordable_pages(model: Model, choice: Choice, setup: Setup, gpu: Gpu | None) -> int:
    tokens = (
        memory.gpu_cache_tokens(model, choice, setup, gpu.free_bytes())
        if gpu
        else memory.cpu_cache_tokens(model, choice, setup)
    )
    return memory.pages_for(tokens, choice)


def open_torch(
    model: Model,
    choice: Choice,
    setup: Setup,
    num_pages: int,
    gpu: Gpu | None,
    wrap: Wrap | None = None,
) -> TorchBackend:
    sizes = (num_pages, memory.page_size(choice), memory.dtype_of(choice))
    options: dict[str, Any] = {
        "wrap": wrap,
        "precision": choice.precision,
        "int8_cache": setup.variant.int8_cache,
    }
    if gpu is None or choice.kernels == "plain":
        devices = [gpu.device if gpu else CPU] * model.config.num_layers
        return TorchBackend(model, *sizes, devices, **options)
    from mercury_engines.backends.cuda.backend import CudaBackend  # Needs Triton.

    return CudaBackend(model, *sizes, gpu, flash=choice.kernels == "flash-attn", **options)
