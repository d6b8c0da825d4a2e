"""Every chosen expert's product in one launch, with shapes that do not depend on the routing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_OUTPUTS, _TILE_INPUTS = 64, 64


class Tiles(NamedTuple):
    """Rows sorted by expert, cut into tiles of one expert each. Spare tiles are empty."""

    order: Tensor
    """For each sorted row, its place among the flattened choices."""
    experts: Tensor
    begins: Tensor
    ends: Tensor
    size: int


def tile_by_expert(choices: Tensor, num_experts: int) -> Tiles:
    ranked, order = choices.flatten().sort(stable=True)
    size = 16 if len(ranked) <= 16 * num_experts else 64
    edges = torch.searchsorted(ranked, torch.arange(num_experts + 1, device=ranked.device))
    counts = (edges.diff() + size - 1) // size
    tiles_until = counts.cumsum(dim=0)
    tiles = torch.arange(len(ranked) // size + min(num_experts, len(ranked)), device=ranked.device)
    experts = torch.searchsorted(tiles_until, tiles, right=True).clamp(max=num_experts - 1)
    begins = edges[experts] + (tiles - (tiles_until - counts)[experts]) * size
    return Tiles(order, experts, begins, edges[experts + 1], size)


@triton.jit
def _grouped_linear(
    x, weights, out, experts, begins, ends, row_stride,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    begin, end = tl.load(begins + tile), tl.load(ends + tile)
    if begin >= end:
        return
    rows = (begin + tl.arange(0, TILE_ROWS))[:, None]
    outputs = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    matrix = weights + (tl.load(experts + tile) * OUTPUTS + outputs) * INPUTS
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        inputs = start + tl.arange(0, TILE_INPUTS)
        across, down = inputs[None, :], inputs[:, None]
        left = tl.load(x + rows * row_stride + across, (rows < end) & (across < INPUTS), other=0.0)
        right = tl.load(matrix + down, (outputs < OUTPUTS) & (down < INPUTS), other=0.0)
        total += tl.dot(left, right, input_precision="ieee")
    inside = (rows < end) & (outputs < OUTPUTS)
    tl.store(out + rows * OUTPUTS + outputs, total.to(out.dtype.element_ty), inside)


def grouped_linear(x: Tensor, weights: Tensor, tiles: Tiles) -> Tensor:
    """Sorted `[rows, inputs]` times each row's own of `[experts, outputs, inputs]`."""
    _, outputs, inputs = weights.shape
    out = x.new_empty((len(x), outputs))
    _grouped_linear[len(tiles.experts), triton.cdiv(outputs, _TILE_OUTPUTS)](
        x, weights, out, tiles.experts, tiles.begins, tiles.ends, x.stride(0),
        outputs, inputs, tiles.size, _TILE_OUTPUTS, _TILE_INPUTS,
    )  # fmt: skip
    return out
