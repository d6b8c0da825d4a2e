"""Recognises a lack of memory, which each library reports in its own way."""

from collections.abc import Callable

import torch
from torch import Tensor

_SIGNS = ("out of memory", "can't allocate memory", "failed to allocate memory", "bad_alloc")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error).lower() for sign in _SIGNS
    )


def in_halves(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Calls it on all the rows, or on fewer at a time if memory runs out."""
    try:
        return function(rows)
    except Exception as error:
        if len(rows) < 2 or not is_out_of_memory(error):
            raise
    return torch.cat([in_halves(function, half) for half in rows.chunk(2)])
