"""The paged KV cache in the layout that the native attention kernel reads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.backends.native.library import Kernels


class NativeKVCache(KVCache):
    """An fp16 KV cache that stores each page's keys transposed, as `[kv_heads, head_size, page_size]`."""

    def __init__(
        self, kernels: Kernels, layer_heads: Sequence[tuple[int, int]], num_pages: int
    ) -> None:
        super().__init__(layer_heads, num_pages, PAGE_SIZE, torch.float16)
        (planes,), (heads, size) = self._runs, layer_heads[0]
        self.layers = [
            (keys.view(num_pages, heads, size, PAGE_SIZE).mT, values)
            for keys, values in self.layers
        ]
        self._commit = kernels.functions.mercury_commit
        self._width = 2 * len(layer_heads) * heads * size
        self._struct = np.array([planes.data_ptr(), len(layer_heads), num_pages, heads, size])
        self.address: int = self._struct.ctypes.data
        """The address of the C struct `KVCache` in `kernels.h`."""

    def commit(self, kv: Tensor, slots: Sequence[int], rows: Sequence[int] | None = None) -> None:
        rows, kv = range(len(kv)) if rows is None else rows, kv.float().contiguous()
        # The kernel does no bounds checks of its own.
        if kv.shape[1] != self._width or len(rows) != len(slots):
            raise ValueError("the keys and values do not fit the slots")
        require_within(rows, len(kv))
        require_within(slots, self.num_pages * PAGE_SIZE)
        indices = np.array([*rows, *slots], np.int64)
        address = indices.ctypes.data
        self._commit(self.address, kv.data_ptr(), address, address + 8 * len(rows), len(rows))


def require_within(indices: Sequence[int], count: int) -> None:
    if indices and not 0 <= min(indices) <= max(indices) < count:
        raise IndexError(f"an index is outside 0 to {count - 1}")
