"""Spreads a decoder's layers over as few GPUs as will hold them."""

import math
from collections.abc import Sequence

import torch

from mercury_engines.backends.pool import CPU
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model

_USABLE = 0.85  # The rest of a device is left for activations and logits.


def place_layers(
    model: Model, dtype: torch.dtype, cache_tokens: int, free_bytes: Sequence[int]
) -> list[torch.device]:
    """A device for each layer and its cache. Whatever is not in a layer goes with the first."""
    config = model.config
    if not free_bytes:
        return [CPU] * config.num_layers
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in model.shapes.items()}
    shared = sum(size for name, size in sizes.items() if not name.startswith("layers."))
    layer = sum(size for name, size in sizes.items() if name.startswith("layers.0."))
    layer += 2 * config.kv_width * cache_tokens * dtype.itemsize

    devices: list[torch.device] = []
    for index, free in enumerate(free_bytes):
        room = int(free * _USABLE) - (0 if devices else shared)
        devices += [torch.device("cuda", index)] * (room // layer)
    if len(devices) < config.num_layers:
        raise MercuryError(
            f"the model and its cache need {(shared + config.num_layers * layer) / _USABLE / 1e9:.1f} GB, "
            f"but the GPUs have {sum(free_bytes) / 1e9:.1f} GB free; add a GPU or shrink the cache"
        )
    return devices[: config.num_layers]
