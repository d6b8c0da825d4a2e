"""Recognises out-of-memory errors, which each library reports in its own way."""

from collections.abc import Callable

import torch
from torch import Tensor

_MESSAGES = ("out of memory", "can't allocate memory", "failed to allocate memory", "bad_alloc")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(message in str(error).lower() for message in _MESSAGES)


def retry_in_halves(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Calls `function` on `[rows, ...]`, and on each half in turn if it runs out of memory."""
    try:
        return function(rows)
    except Exception as error:
        if len(rows) < 2 or not is_out_of_memory(error):
            raise
    return torch.cat([retry_in_halves(function, half) for half in rows.chunk(2)])
