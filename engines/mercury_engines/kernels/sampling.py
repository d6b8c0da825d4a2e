"""The sampler's noise and argmax in one read of the logits, where torch would take twenty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury_engines.denoise import noise

_TILE = 4096
_MIX_A, _MIX_B = tl.constexpr(noise.MIX_A), tl.constexpr(noise.MIX_B)


@triton.jit
def _mixed(bits, MULTIPLIER: tl.constexpr):
    product = bits * MULTIPLIER
    return product ^ ((product >> 16) & 0xFFFF)


@triton.jit
def _noisy_argmax(scaled, spread_ids, keys, peaks, winners, size, TILE: tl.constexpr):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tile * TILE + tl.arange(0, TILE)
    high, low = tl.load(keys + 3 * row), tl.load(keys + 3 * row + 1)
    bits = _mixed(tl.load(spread_ids + columns, columns < size, other=0) ^ high, _MIX_A)
    bits = _mixed(bits + low, _MIX_B)
    small = tl.abs(bits.to(tl.float32)) * 2.0**-31
    small = tl.minimum(tl.maximum(small, 2.0**-32), 1 - 2.0**-24)
    # -log(1 - small), by its series where the subtraction would lose the digits that matter.
    series = small * (1 + small * (1 / 2 + small * (1 / 3 + small * (1 / 4 + small / 5))))
    gumbel = -tl.log(tl.where(small < 1 / 16, series, -tl.log(1 - small)))
    scores = tl.load(scaled + row * size + columns, columns < size, other=float("-inf"))
    scores += gumbel * tl.load(keys + 3 * row + 2)
    place = row * tl.num_programs(1) + tile
    tl.store(peaks + place, tl.max(scores, axis=0))
    tl.store(winners + place, tl.minimum(tile * TILE + tl.argmax(scores, axis=0), size - 1))


def noisy_argmax(scaled: Tensor, spread_ids: Tensor, keys: Tensor) -> Tensor:
    """`keys` is int32 `[rows, 3]`: the halves of each row's key, and 1 if the row takes noise."""
    rows, size = scaled.shape
    grid = (rows, triton.cdiv(size, _TILE))
    peaks, winners = scaled.new_empty(grid), scaled.new_empty(grid, dtype=torch.int64)
    _noisy_argmax[grid](scaled.contiguous(), spread_ids, keys, peaks, winners, size, _TILE)
    return winners.gather(1, peaks.argmax(dim=1, keepdim=True))[:, 0]
