"""The memory behind the paged cache of keys and values."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from mercury_engines.tensors import beside

CPU = torch.device("cpu")
ALIGNMENT = 256  # Bytes. TensorRT refuses other addresses.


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
            self._runs.append(aligned_zeros(shape, dtype, device))
        planes = [plane for run in self._runs for plane in run]
        self.layers = list(zip(planes[::2], planes[1::2], strict=True))

    def commit(self, kv: Tensor, slots: Sequence[int], rows: Sequence[int] | None = None) -> None:
        """Write `rows` of the last pass's `Activations.kv`; a slot is `page * page_size + offset`."""
        kv = kv if rows is None else kv[beside(kv, rows)]
        index = torch.tensor(slots)
        pages, offsets = index // self.page_size, index % self.page_size
        shapes = [(len(run), run.shape[2], run.shape[4]) for run in self._runs]
        parts = kv.split([math.prod(shape) for shape in shapes], dim=1)
        for run, shape, part in zip(self._runs, shapes, parts, strict=True):
            run[:, beside(run, pages), :, beside(run, offsets)] = part.to(run.device).unflatten(
                1, shape
            )

    def clear(self, pages: Sequence[int]) -> None:
        for run in self._runs:
            run[:, beside(run, pages)] = 0

    def by_graph_input(self) -> dict[str, Tensor]:
        """As the ONNX graphs name and shape them: `[pages * kv_heads, page_size, head_size]`."""
        return {
            f"{name}.{index}": plane.flatten(0, 1)
            for index, layer in enumerate(self.layers)
            for name, plane in zip(("keys", "values"), layer, strict=True)
        }


def gather_pages(plane: Tensor, page_table: Tensor) -> Tensor:
    """One layer's keys or values for `[..., pages]`, as `[..., tokens, kv_heads * head_size]`."""
    return plane[page_table.to(plane.device)].transpose(-3, -2).flatten(-2).flatten(-3, -2)


def aligned_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    # numpy's zeros cost no memory until they are written; torch's cost it all at once.
    raw = (
        torch.from_numpy(np.zeros(size + ALIGNMENT, np.uint8))
        if device.type == "cpu"
        else torch.zeros(size + ALIGNMENT, dtype=torch.uint8, device=device)
    )
    return raw[-raw.data_ptr() % ALIGNMENT :][:size].view(dtype).view(*shape)
