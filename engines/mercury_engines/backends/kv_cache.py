"""The tensors of the paged KV cache. The runtime decides which sequence owns each page."""

import math
import mmap
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from mercury_engines.tensors import to_device_of

CPU = torch.device("cpu")
ALIGNMENT = 256  # Bytes. TensorRT refuses other addresses.
_SCALE_RANGE = (6e-8, 6e4)  # Scales are clamped to what fp16 can represent.


class KVCache:
    """Holds two planes per layer, its keys and its values, each `[pages, kv_heads, page_size, head_size]`.

    Page 0 is never allocated, because it pads page tables. Unwritten memory is zero, because a NaN would
    corrupt attention even where it is masked. With `int8`, each head of each token has its own scale.
    """

    def __init__(
        self,
        layer_heads: Sequence[tuple[int, int]],
        num_pages: int,
        page_size: int,
        dtype: torch.dtype = torch.float32,
        devices: Sequence[torch.device] | None = None,
        int8: bool = False,
    ) -> None:
        """`layer_heads` gives each layer's `(kv_heads, head_size)`."""
        self._dtype = dtype
        self.num_pages = num_pages
        self.page_size = page_size
        # A run of layers with one shape and device shares a tensor, so a commit is one copy, not sixty.
        self._runs: list[Tensor] = []
        self._scale_runs: list[Tensor] = []
        placed = zip(layer_heads, devices or [CPU] * len(layer_heads), strict=True)
        for ((heads, size), device), run in groupby(placed):
            shape = (2 * len(list(run)), num_pages, heads, page_size, size)
            self._runs.append(aligned_zeros(shape, torch.int8 if int8 else dtype, device))
            if int8:
                self._scale_runs.append(_aligned_scales(shape[:-1], device))
        self.layers, self.scales = _by_layer(self._runs), _by_layer(self._scale_runs)

    @property
    def page_bytes(self) -> int:
        return sum(run[:, 0].nbytes for run in (*self._runs, *self._scale_runs))

    def gather(self, layer: int, page_table: Tensor) -> list[Tensor]:
        """Returns a layer's keys and values, dequantised and shaped as by `gather_pages`."""
        if not self.scales:
            return [gather_pages(plane, page_table) for plane in self.layers[layer]]
        pages = page_table.to(self.layers[layer][0].device)
        return [
            _by_token(plane[pages].to(self._dtype).mul_(scales[pages]))
            for plane, scales in zip(self.layers[layer], self.scales[layer], strict=True)
        ]

    def commit(self, kv: Tensor, slots: Sequence[int], rows: Sequence[int] | None = None) -> None:
        """Stores `rows` of the last forward pass's `kv`, `[tokens, cache_width]`, in `slots`."""
        # A slot is `page * page_size + offset`.
        places = np.divmod(np.array(slots, np.int64), self.page_size)
        pages, offsets, *chosen = to_device_of(
            kv, np.array(places if rows is None else (*places, rows))
        )
        kv = kv.index_select(0, *chosen) if chosen else kv
        shapes = [(len(run), run.shape[2], run.shape[4]) for run in self._runs]
        parts = kv.split([math.prod(shape) for shape in shapes], dim=1)
        for number, (run, shape, part) in enumerate(zip(self._runs, shapes, parts, strict=True)):
            place = (slice(None), to_device_of(run, pages), slice(None), to_device_of(run, offsets))
            heads = part.to(run.device).unflatten(1, shape)
            if self._scale_runs:
                peaks = heads.abs().amax(dim=-1, keepdim=True).float()
                scales = (peaks / 127).clamp(*_SCALE_RANGE).half()
                self._scale_runs[number][place] = scales
                heads = (heads.float() / scales).round_().clamp_(-127, 127).to(torch.int8)
            run[place] = heads

    def clear(self, pages: Sequence[int]) -> None:
        for run in (*self._runs, *self._scale_runs):
            run[:, to_device_of(run, pages)] = 0

    def by_graph_input(self) -> dict[str, Tensor]:
        """Returns the planes by their ONNX input names, as `[pages * kv_heads, page_size, head_size]`."""
        return {
            f"{name}{suffix}.{index}": plane.flatten(0, 1)
            for suffix, layers in (("", self.layers), ("_scale", self.scales))
            for index, layer in enumerate(layers)
            for name, plane in zip(("keys", "values"), layer, strict=True)
        }


def gather_pages(plane: Tensor, page_table: Tensor) -> Tensor:
    """Gathers the pages in `page_table`, `[..., pages]`, as `[..., tokens, kv_heads * head_size]`."""
    return _by_token(plane[page_table.to(plane.device)])


def _by_token(pages: Tensor) -> Tensor:
    return pages.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def _by_layer(runs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    planes = [plane for run in runs for plane in run]
    return list(zip(planes[::2], planes[1::2], strict=True))


def _aligned_scales(shape: Sequence[int], device: torch.device) -> Tensor:
    """Returns zeros, `[*shape, 1]`. A page has few scales, so each plane is padded to an aligned address."""
    size = math.prod(shape[1:])
    padded = aligned_zeros((shape[0], size + -size % ALIGNMENT), torch.float16, device)
    return padded[:, :size].view(*shape, 1)


def aligned_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    # A mapping costs memory only where it is written. torch's zeros cost it all at once, and numpy's come in
    # huge pages, of which the first token would touch one in every plane.
    raw = (
        torch.frombuffer(mmap.mmap(-1, size + ALIGNMENT, mmap.MAP_PRIVATE), dtype=torch.uint8)
        if device.type == "cpu"
        else torch.zeros(size + ALIGNMENT, dtype=torch.uint8, device=device)
    )
    return raw[-raw.data_ptr() % ALIGNMENT :][:size].view(dtype).view(*shape)
