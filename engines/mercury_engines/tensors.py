"""Copies small values to a device without synchronising with it."""

from typing import Any

import torch
from torch import Tensor


def to_device_of(other: Tensor, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """Returns `values` as a tensor on `other`'s device. A blocking copy would wait for all queued work."""
    return torch.as_tensor(values, dtype=dtype).to(other.device, non_blocking=True)
