"""Norms and rotations of packed rows, each in one launch. Inputs may be slices of wider rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096  # Elements that one program holds, unless a single run is longer.


@triton.jit
def _rms_norm(
    x, weight, out, row_stride, eps,
    RUNS: tl.constexpr, SIZE: tl.constexpr, TILE_RUNS: tl.constexpr, TILE_SIZE: tl.constexpr,
    WEIGHTED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    runs = tl.program_id(1) * TILE_RUNS + tl.arange(0, TILE_RUNS)
    features = tl.arange(0, TILE_SIZE)
    columns = runs[:, None] * SIZE + features[None, :]
    inside = (runs < RUNS)[:, None] & (features < SIZE)[None, :]
    values = tl.load(x + row * row_stride + columns, inside, other=0.0).to(tl.float32)
    values /= tl.sqrt(tl.sum(values * values, axis=1) / SIZE + eps)[:, None]
    if WEIGHTED:
        values *= tl.load(weight + features, features < SIZE, other=0.0).to(tl.float32)[None, :]
    tl.store(out + row * (RUNS * SIZE) + columns, values.to(out.dtype.element_ty), inside)


def rms_norm(x: Tensor, size: int, weight: Tensor | None, eps: float) -> Tensor:
    """Over each run of `size` features of `[rows, runs * size]`."""
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    runs, tile_size = x.shape[1] // size, triton.next_power_of_2(size)
    tile_runs = min(triton.next_power_of_2(runs), max(1, _TILE // tile_size))
    _rms_norm[len(x), triton.cdiv(runs, tile_runs)](
        x, x if weight is None else weight, out, x.stride(0), eps,
        runs, size, tile_runs, tile_size, weight is not None,
    )  # fmt: skip
    return out


@triton.jit
def _rotate(
    x, cos, sin, out, row_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_SIZE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    features = tl.arange(0, TILE_SIZE)
    turns, leads = features < 2 * PAIRS, features < PAIRS
    pair = row * PAIRS + tl.where(leads, features, features - PAIRS)
    own_share = tl.load(cos + pair, turns, other=1.0)
    other_share = tl.load(sin + pair, turns, other=0.0) * tl.where(leads, -1.0, 1.0)

    columns = heads[:, None] * SIZE + features[None, :]
    inside = (heads < HEADS)[:, None] & (features < SIZE)[None, :]
    source = x + row * row_stride + columns
    own = tl.load(source, inside, other=0.0).to(tl.float32)
    partner = source + tl.where(leads, PAIRS, -PAIRS)[None, :]
    other = tl.load(partner, inside & turns[None, :], other=0.0).to(tl.float32)
    rotated = own * own_share[None, :] + other * other_share[None, :]
    tl.store(out + row * (HEADS * SIZE) + columns, rotated.to(out.dtype.element_ty), inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    """As `torch_ops.rotate`, for `[rows, heads * head_size]` and fp32 angles `[rows, pairs]`."""
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    heads, tile_size = x.shape[1] // head_size, triton.next_power_of_2(head_size)
    tile_heads = min(triton.next_power_of_2(heads), max(1, _TILE // 4 // tile_size))
    _rotate[len(x), triton.cdiv(heads, tile_heads)](
        x, cos, sin, out, x.stride(0), heads, head_size, cos.shape[1], tile_heads, tile_size
    )
    return out
