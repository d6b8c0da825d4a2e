"""Fused RMS norm, gated activation and rotary embedding kernels. Inputs may be slices of wider rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mercury_engines.kernels.hadamard import MIN_RUNS, NO_OPERAND, RUN, Operand, store_row_operand
from mercury_engines.kernels.launch import Target, await_inputs

_NORM_TILE = 4096  # One program holds this many elements, unless a single run is longer.
_GATE_TILE = _OPERAND_TILE = MIN_RUNS * RUN.value


@triton.jit
def _rms_norm(
    x, update, weight, total, out, x_stride, update_stride, eps,
    operand, input_scale, BLOCK: tl.constexpr, PLANES: tl.constexpr,
    RUNS: tl.constexpr, SIZE: tl.constexpr, TILE_RUNS: tl.constexpr, TILE_SIZE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    runs = tl.program_id(1) * TILE_RUNS + tl.arange(0, TILE_RUNS)
    features = tl.arange(0, TILE_SIZE)[None, :]
    columns = runs[:, None] * SIZE + features
    inside = (runs < RUNS)[:, None] & (features < SIZE)
    gains = 1.0
    if weight is not None:
        gains = tl.load(weight + features, features < SIZE, other=0.0).to(tl.float32)
    await_inputs(PDL)
    values = tl.load(x + row * x_stride + columns, inside, other=0.0).to(tl.float32)
    if update is not None:
        values += tl.load(update + row * update_stride + columns, inside, other=0.0).to(tl.float32)
        tl.store(total + row * (RUNS * SIZE) + columns, values.to(total.dtype.element_ty), inside)
    values *= tl.rsqrt(tl.sum(values * values, axis=1) / SIZE + eps)[:, None] * gains
    normed = values.to(out.dtype.element_ty)
    tl.store(out + row * (RUNS * SIZE) + columns, normed, inside)
    if operand is not None:
        tl.static_assert(RUNS == 1)
        store_row_operand(normed, operand, row, 0, input_scale, SIZE, TILE_SIZE, BLOCK, PLANES)


def rms_norm(
    x: Tensor,
    size: int,
    weight: Tensor | None,
    eps: float,
    target: Target,
    update: Tensor | None = None,
    operand: Operand = NO_OPERAND,
) -> tuple[Tensor, Tensor]:
    """Returns `x + update` and its RMS norm over each run of `size` features. All are `[rows, runs * size]`."""
    out, total = x.new_empty(x.shape), x if update is None else x.new_empty(x.shape)
    runs, tile_size = x.shape[1] // size, triton.next_power_of_2(size)
    if operand.out is not None:
        tile_size = max(tile_size, _OPERAND_TILE)
    tile_runs = min(triton.next_power_of_2(runs), max(1, _NORM_TILE // tile_size))
    _rms_norm[len(x), triton.cdiv(runs, tile_runs)](
        x, update, weight, total, out, x.stride(0), 0 if update is None else update.stride(0), eps,
        *operand, runs, size, tile_runs, tile_size, num_warps=8, **target.options,
    )  # fmt: skip
    return total, out


@triton.jit
def _gate(
    x, out, stride, operand, input_scale, BLOCK: tl.constexpr, PLANES: tl.constexpr,
    SIZE: tl.constexpr, GELU: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    columns = first + tl.arange(0, TILE)
    await_inputs(PDL)
    gate = tl.load(x + row * stride + columns, columns < SIZE, other=0.0).to(tl.float32)
    up = tl.load(x + row * stride + SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
    # This is GELU's tanh approximation, since (1 + tanh z) / 2 is the sigmoid of 2z.
    slope = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    gated = (gate * tl.sigmoid(slope) * up).to(out.dtype.element_ty)
    tl.store(out + row * SIZE + columns, gated, columns < SIZE)
    if operand is not None:
        store_row_operand(gated, operand, row, first, input_scale, SIZE, TILE, BLOCK, PLANES)


def gate(
    gate_up: Tensor, size: int, gelu: bool, target: Target, operand: Operand = NO_OPERAND
) -> Tensor:
    """Applies SwiGLU, or GeGLU with `gelu`: `[rows, 2 * size]` to `[rows, size]`."""
    out = gate_up.new_empty((len(gate_up), size))
    _gate[len(out), triton.cdiv(size, _GATE_TILE)](
        gate_up, out, gate_up.stride(0), *operand, size, gelu, _GATE_TILE, **target.options
    )
    return out


class HeadNorms(NamedTuple):
    """The RMS norm weights of each query head and key head, both `[head_size]`."""

    query: Tensor
    key: Tensor
    eps: float


@triton.jit
def _rotated(
    source, inside, weight, eps, cos, sin, SIZE: tl.constexpr, PAIRS: tl.constexpr, features
):
    """Norms and rotates the heads that start at `source`. `cos` and `sin` point at the token's values."""
    turns, leads = features < 2 * PAIRS, features < PAIRS
    partners = features + tl.where(leads, PAIRS, -PAIRS)
    pairs = tl.where(leads, features, partners)
    own = tl.load(source + features, inside, other=0.0).to(tl.float32)
    other = tl.load(source + partners, inside & turns, other=0.0).to(tl.float32)
    if weight is not None:
        gain = tl.rsqrt(tl.sum(own * own, axis=1) / SIZE + eps)[:, None]
        own *= gain * tl.load(weight + features, features < SIZE, other=0.0).to(tl.float32)
        other *= gain * tl.load(weight + partners, turns, other=0.0).to(tl.float32)
    other *= tl.load(sin + pairs, turns, other=0.0) * tl.where(leads, -1.0, 1.0)
    return own * tl.load(cos + pairs, turns, other=1.0) + other


@triton.jit
def _rotate(
    q, k, v, q_weight, k_weight, cos, sin, query_gain, out, kv,
    q_stride, k_stride, v_stride, kv_stride, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    TILE_GROUP: tl.constexpr, TILE_SIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program takes one KV head of one token, and the query heads that share it."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members, features = tl.arange(0, TILE_GROUP)[:, None], tl.arange(0, TILE_SIZE)[None, :]
    starts, start = (kv_head * GROUP + members) * SIZE, kv_head * SIZE
    in_head = features < SIZE
    inside = (members < GROUP) & in_head
    cos, sin = cos + row * PAIRS, sin + row * PAIRS
    await_inputs(PDL)
    values = tl.load(v + row * v_stride + start + features, in_head)
    keys = _rotated(
        k + row * k_stride + start, in_head, k_weight, eps, cos, sin, SIZE, PAIRS, features
    )
    queries = _rotated(
        q + row * q_stride + starts, inside, q_weight, eps, cos, sin, SIZE, PAIRS, features
    )
    if query_gain is not None:
        queries *= tl.load(query_gain + row)
    tl.store(
        out + row * (KV_HEADS * GROUP * SIZE) + starts + features, queries.to(values.dtype), inside
    )
    tl.store(kv + row * kv_stride + start + features, keys.to(values.dtype), in_head)
    tl.store(kv + row * kv_stride + KV_HEADS * SIZE + start + features, values, in_head)


def rotate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv: Tensor,
    rotation: tuple[Tensor, Tensor, Tensor | None],
    head_size: int,
    norms: HeadNorms | None,
    target: Target,
) -> Tensor:
    """Norms and rotates each head of `q`, `[tokens, query_width]`, and of `k`, `[tokens, kv_width]`.

    Returns the new `q`, and writes the new `k` beside `v` into `kv`, `[tokens, 2 * kv_width]`.
    """
    out = q.new_empty(q.shape)
    kv_heads, group = k.shape[1] // head_size, q.shape[1] // k.shape[1]
    q_weight, k_weight, eps = norms or (None, None, 0.0)
    _rotate[len(q), kv_heads](
        q, k, v, q_weight, k_weight, *rotation, out, kv,
        q.stride(0), k.stride(0), v.stride(0), kv.stride(0), eps,
        kv_heads, group, head_size, rotation[0].shape[1],
        triton.next_power_of_2(group), triton.next_power_of_2(head_size),
        num_warps=2, **target.options,
    )  # fmt: skip
    return out
