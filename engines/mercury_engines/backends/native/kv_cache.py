"""The paged KV cache in the layout that the native attention kernel reads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.backends.native.library import Kernels


class NativeKVCache(KVCache):
    """An fp16 or int8 KV cache that stores each page's keys transposed, `[kv_heads, head_size, page_size]`."""

    def __init__(
        self, kernels: Kernels, layer_heads: Sequence[tuple[int, int]], num_pages: int, int8: bool
    ) -> None:
        # In int8, each head's levels in a page are followed by their scales, of two bytes a token.
        heads, size = layer_heads[0]
        stored = [(heads, size + 2 if int8 else size)] * len(layer_heads)
        super().__init__(stored, num_pages, PAGE_SIZE, torch.int8 if int8 else torch.float16)
        (planes,), self._dtype = self._runs, torch.float16
        levels, scales = planes.flatten(-2).tensor_split([PAGE_SIZE * size], dim=-1)
        keys = levels[::2].unflatten(-1, (size, PAGE_SIZE)).mT
        self.layers = list(zip(keys, levels[1::2].unflatten(-1, (PAGE_SIZE, size)), strict=True))
        if int8:
            scales = scales.view(torch.float16)[..., None]
            self.scales = list(zip(scales[::2], scales[1::2], strict=True))
        self._commit = kernels.functions.mercury_commit
        self._width = 2 * len(layer_heads) * heads * size
        self._struct = np.array([planes.data_ptr(), len(layer_heads), num_pages, heads, size, int8])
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
