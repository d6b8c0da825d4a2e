"""Copies small values to and from a device without synchronising with it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HostArrays = Mapping[str, NDArray[Any]]


def to_device_of(other: Tensor, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """Returns `values` as a tensor on `other`'s device. A blocking copy would wait for all queued work."""
    return pinned_for(other, torch.as_tensor(values, dtype=dtype)).to(
        other.device, non_blocking=True
    )


def uploaded(other: Tensor, arrays: HostArrays) -> dict[str, Tensor]:
    """Does `to_device_of` for each array, keeping its dtype."""
    return {
        name: pinned_for(other, torch.from_numpy(array)).to(other.device, non_blocking=True)
        for name, array in arrays.items()
    }


def power_of_two(size: int) -> int:
    """Rounds a size up, so that few shapes occur and each CUDA graph is used often."""
    return 1 << max(0, size - 1).bit_length()


def pinned_for(other: Tensor, tensor: Tensor) -> Tensor:
    """A large copy to a GPU from memory that is not pinned waits for the stream, even if asked not to."""
    return tensor.pin_memory() if other.is_cuda and tensor.is_cpu else tensor


def start_copy(tensor: Tensor) -> Callable[[], NDArray[np.float32]]:
    """Queues a copy to the host. The result waits for that copy, but not for work that is queued after it."""
    if not tensor.is_cuda:
        return tensor.numpy
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def wait() -> NDArray[np.float32]:
        done.synchronize()
        return copy.numpy()

    return wait
