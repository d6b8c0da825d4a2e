"""The memory behind the paged cache of keys and values."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


class KVPool:
    """Per layer, keys and values shaped `[pages, kv_heads, page_size, head_size]`.

    Page 0 is never handed out: it pads page tables. Unwritten memory is zero, because a masked
    NaN would still poison attention.
    """

    def __init__(
        self,
        layer_heads: Sequence[tuple[int, int]],
        num_pages: int,
        page_size: int,
        dtype: torch.dtype = torch.float32,
        devices: Sequence[torch.device] | None = None,
    ) -> None:
        """`layer_heads` gives each layer's number of key-value heads and their size."""
        self.num_pages = num_pages
        self.page_size = page_size
        # Neighbouring layers that are alike share a tensor, so a commit is one copy, not sixty.
        self._runs: list[Tensor] = []
        placed = zip(layer_heads, devices or [CPU] * len(layer_heads), strict=True)
        for ((heads, size), device), run in groupby(placed):
            shape = (2 * len(list(run)), num_pages, heads, page_size, size)
            self._runs.append(_zeros(shape, dtype, device))
        planes = [plane for run in self._runs for plane in run]
        self.layers = list(zip(planes[::2], planes[1::2], strict=True))

    def commit(self, kv: Tensor, slots: Sequence[int]) -> None:
        """Write rows of `Activations.kv`; a slot is `page * page_size + offset`."""
        index = torch.tensor(slots)
        pages, offsets = index // self.page_size, index % self.page_size
        shapes = [(len(run), run.shape[2], run.shape[4]) for run in self._runs]
        parts = kv.split([math.prod(shape) for shape in shapes], dim=1)
        for run, shape, part in zip(self._runs, shapes, parts, strict=True):
            run[:, pages, :, offsets] = part.to(run.device).unflatten(1, shape)


def gather_pages(plane: Tensor, page_table: Tensor) -> Tensor:
    """One layer's keys or values for `[..., pages]`, as `[..., tokens, kv_heads * head_size]`."""
    return plane[page_table.to(plane.device)].transpose(-3, -2).flatten(-2).flatten(-3, -2)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu" and dtype == torch.float32:
        # numpy's zeros cost no memory until they are written; torch's cost it all at once.
        return torch.from_numpy(np.zeros(shape, np.float32))
    return torch.zeros(shape, dtype=dtype, device=device)
