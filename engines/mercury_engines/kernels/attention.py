"""Block attention over a paged cache and a pass's own keys, without copying either.

A program takes a tile of one span's queries, with all the query heads that share a key head, so each
key is read once. When that leaves the GPU mostly idle, the keys are split among several programs,
whose results are then merged.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury_engines.models.config import AttentionConfig

_MOST_SPLITS = 8
_TILE_BYTES = (
    16384  # Of queries, keys or values. Several fit in the shared memory of any Ampere GPU.
)
# Stands for minus infinity, which would make NaN of a row with no keys.
_FLOOR = tl.constexpr(-1e30)


@triton.jit
def _absorb(q, k, v, seen, scale, peak, total, mixed):
    """One tile of keys into a running softmax."""
    scores = tl.where(seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, _FLOOR)
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights = tl.where(seen, tl.exp(scores - new_peak[:, None]), 0.0)
    fade = tl.exp(peak - new_peak)
    mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, axis=1), mixed


@triton.jit
def _attend(
    q, k, v, pool_k, pool_v, scales_k, scales_v, out, log_totals,
    firsts, lengths, cached, page_table, untils, block_starts,
    q_stride, k_stride, v_stride, table_stride, num_tokens, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SPLITS: tl.constexpr, SCALED: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_SIZE: tl.constexpr,
):  # fmt: skip
    span, kv_head = tl.program_id(1) // KV_HEADS, tl.program_id(1) % KV_HEADS
    split = tl.program_id(2)
    first, length = tl.load(firsts + span), tl.load(lengths + span)
    if tl.program_id(0) * TILE_ROWS >= length * GROUP:
        return
    num_cached = tl.load(cached + span).to(tl.int32)

    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    real = rows < length * GROUP
    tokens, heads = first + rows // GROUP, kv_head * GROUP + rows % GROUP
    features = tl.arange(0, TILE_SIZE)[None, :]
    in_head = features < SIZE
    places = (tokens * q_stride + heads * SIZE)[:, None] + features
    queries = tl.load(q + places, real[:, None] & in_head, other=0.0)

    until = tl.load(untils + tokens, real, other=0).to(tl.int32)
    since = tl.zeros([TILE_ROWS], tl.int32)
    if WINDOW > 0:
        since = tl.load(block_starts + tokens, real, other=2**30).to(tl.int32) - (WINDOW - 1)
    low, high = tl.maximum(tl.min(since, axis=0), 0), tl.max(until, axis=0)
    share = tl.cdiv(high - low, SPLITS * TILE_KEYS) * TILE_KEYS
    begin = low + split * share
    end = tl.minimum(begin + share, high)

    peak = tl.full([TILE_ROWS], _FLOOR, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    mixed = tl.zeros([TILE_ROWS, TILE_SIZE], tl.float32)
    cached_end = tl.minimum(end, num_cached)
    for start in range(begin, cached_end, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        there = keys < cached_end
        pages = tl.load(page_table + span * table_stride + keys // PAGE, there, other=0)
        held = (pages * KV_HEADS + kv_head) * PAGE + keys % PAGE
        slots = (held * SIZE)[:, None] + features
        old_k = tl.load(pool_k + slots, there[:, None] & in_head, other=0)
        old_v = tl.load(pool_v + slots, there[:, None] & in_head, other=0)
        if SCALED:
            old_k = old_k.to(tl.float32) * tl.load(scales_k + held, there, other=0.0)[:, None]
            old_v = old_v.to(tl.float32) * tl.load(scales_v + held, there, other=0.0)[:, None]
        peak, total, mixed = _absorb(
            queries, old_k.to(queries.dtype), old_v.to(queries.dtype),
            there[None, :] & (keys[None, :] < until[:, None]) & (keys[None, :] >= since[:, None]),
            scale, peak, total, mixed,
        )  # fmt: skip
    for start in range(tl.maximum(begin, num_cached), end, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        there = keys < end
        own, columns = (first + keys - num_cached)[:, None], kv_head * SIZE + features
        peak, total, mixed = _absorb(
            queries,
            tl.load(k + own * k_stride + columns, there[:, None] & in_head, other=0.0),
            tl.load(v + own * v_stride + columns, there[:, None] & in_head, other=0.0),
            there[None, :] & (keys[None, :] < until[:, None]) & (keys[None, :] >= since[:, None]),
            scale, peak, total, mixed,
        )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)  # This split held no key that the row sees.
    targets = (split * num_tokens + tokens) * (KV_HEADS * GROUP) + heads
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + targets[:, None] * SIZE + features, result, real[:, None] & in_head)
    if SPLITS > 1:
        tl.store(log_totals + targets, peak + tl.log(total), real)


@triton.jit
def _merge(
    parts, log_totals, out, num_rows,
    SPLITS: tl.constexpr, SIZE: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_SIZE: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    features = tl.arange(0, TILE_SIZE)[None, :]
    real = rows < num_rows
    inside = real[:, None] & (features < SIZE)
    peak = tl.full([TILE_ROWS], _FLOOR, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    mixed = tl.zeros([TILE_ROWS, TILE_SIZE], tl.float32)
    for split in tl.static_range(SPLITS):
        sources = split * num_rows + rows
        log_total = tl.load(log_totals + sources, real, other=0.0)
        new_peak = tl.maximum(peak, log_total)
        fade, weight = tl.exp(peak - new_peak), tl.exp(log_total - new_peak)
        part = tl.load(parts + sources[:, None] * SIZE + features, inside, other=0.0)
        mixed = mixed * fade[:, None] + part * weight[:, None]
        peak, total = new_peak, total * fade + weight
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * SIZE + features, result, inside)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pool: tuple[Tensor, Tensor],
    packed: Mapping[str, Tensor],
    config: AttentionConfig,
    processors: int,
    scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Rotated `[tokens, heads * head_size]`, laid out by `packing.pack`. Rows of padding are undefined."""
    spans, queries = packed["pad"].shape
    size, group = config.head_size, config.num_heads // config.num_kv_heads
    tile_size = max(16, triton.next_power_of_2(size))
    tile_keys = max(16, min(64, _TILE_BYTES // (tile_size * q.element_size())))
    tile_rows = max(16, min(tile_keys, triton.next_power_of_2(queries * group)))
    grid = (triton.cdiv(queries * group, tile_rows), spans * config.num_kv_heads)
    splits = min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(processors, grid[0] * grid[1])))

    out = parts = log_totals = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    rows = len(q) * config.num_heads
    if splits > 1:
        parts = q.new_empty((splits, rows, size), dtype=torch.float32)
        log_totals = q.new_empty((splits, rows), dtype=torch.float32)
    _attend[*grid, splits](
        q, k, v, *pool, *(scales or pool), parts, log_totals,
        *(packed[name] for name in ("first", "length", "cached", "page_table", "until", "block_start")),
        q.stride(0), k.stride(0), v.stride(0), packed["page_table"].stride(0), len(q), config.scale,
        config.num_kv_heads, group, size, pool[0].shape[2], config.window or 0, splits, scales is not None,
        tile_rows, tile_keys, tile_size, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge[(triton.cdiv(rows, 16),)](parts, log_totals, out, rows, splits, size, 16, tile_size)
    return out
