"""Moves small values to a device without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def beside(other: Tensor, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """`values` on `other`'s device. A blocking copy would wait for all the work queued there."""
    return torch.as_tensor(values, dtype=dtype).to(other.device, non_blocking=True)
