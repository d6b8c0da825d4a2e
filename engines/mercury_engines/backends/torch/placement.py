"""Opens the torch back end: on one device, or with its layers spread over several GPUs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from mercury_engines.backends import memory
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.kv_cache import CPU
from mercury_engines.backends.torch.backend import TorchBackend, Wrap
from mercury_engines.devices import Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions

_USABLE_SHARE = 0.85  # The rest of a device's budget is left for activations and logits.


def place_layers(
    model: Model,
    dtype: torch.dtype,
    cache_tokens: int,
    free_bytes: Sequence[int],
    precision: str = "bf16",
) -> list[torch.device]:
    """Assigns a device to each layer and its KV cache. Weights outside the layers go with the first layer."""
    config = model.config
    weights = partial(model.nbytes, precision, dtype.itemsize)
    sizes = [
        weights(f"layers.{index}.") + dtype.itemsize * 2 * layer.kv_width * cache_tokens
        for index, layer in enumerate(config.attention)
    ]
    drafter_width = config.cache_width - 2 * sum(layer.kv_width for layer in config.attention)
    sizes[0] += weights() - weights("layers.") + dtype.itemsize * drafter_width * cache_tokens

    devices: list[torch.device] = []
    for index, free in enumerate(free_bytes):
        remaining = free * _USABLE_SHARE
        while len(devices) < len(sizes) and (remaining := remaining - sizes[len(devices)]) >= 0:
            devices.append(torch.device("cuda", index))
    if len(devices) < len(sizes):
        raise MercuryError(
            f"the model and its cache need {sum(sizes) / _USABLE_SHARE / 1e9:.1f} GB, but the GPUs have "
            f"{sum(free_bytes) / 1e9:.1f} GB to spare; add a GPU or lower max_model_len"
        )
    return devices


def spread_by_layer(model: Model, choice: BackendChoice, options: EngineOptions) -> TorchBackend:
    dtype, int8 = memory.dtype_of(choice), options.variant.int8_cache
    num_pages = memory.pages_for(memory.cpu_cache_tokens(model, choice, options), choice)
    free = [memory.gpu_budget(gpu, gpu.free_bytes(), options) for gpu in choice.gpus]
    devices = place_layers(model, dtype, num_pages * memory.PAGE_SIZE, free, choice.precision)
    sizes = (num_pages, memory.PAGE_SIZE, dtype)
    return TorchBackend(model, *sizes, devices, precision=choice.precision, int8_cache=int8)


def open_torch(
    model: Model,
    choice: BackendChoice,
    options: EngineOptions,
    num_pages: int,
    gpu: Gpu | None,
    wrap: Wrap | None = None,
) -> TorchBackend:
    sizes = (num_pages, memory.page_size(choice), memory.dtype_of(choice))
    int8 = options.variant.int8_cache
    kwargs: dict[str, Any] = {"precision": choice.precision, "int8_cache": int8, "wrap": wrap}
    if gpu is None or choice.kernels == "plain":
        devices = [gpu.device if gpu else CPU] * model.config.num_layers
        return TorchBackend(model, *sizes, devices, **kwargs)
    from mercury_engines.backends.torch.cuda_backend import CudaBackend  # Needs Triton.

    if choice.kernels == "flash-attn":
        from mercury_engines.backends.torch.flash import FlashAttention

        kwargs["attention"] = FlashAttention
    return CudaBackend(model, *sizes, gpu, cuda_graphs=options.cuda_graphs, **kwargs)
