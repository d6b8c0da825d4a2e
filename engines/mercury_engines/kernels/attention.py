"""Block attention over the paged KV cache and a forward pass's new keys, without copying either.

A program takes a tile of one span's queries, with all the query heads that share a KV head, so each key is read
once. When that leaves the GPU mostly idle, the keys are split among several programs, as in flash-decoding, and
the last to finish merges their results. Programs find their work from the spans' lengths, so the launch depends
only on the number of tokens, and one CUDA graph serves any batch of that size.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury_engines.kernels.hadamard import NO_OPERAND, RUN, Operand, store_operand
from mercury_engines.kernels.launch import Target, arrives_last, await_inputs
from mercury_engines.models.config import AttentionConfig

_MAX_SPLITS = tl.constexpr(16)
_PROGRAMS_PER_SM = 4  # Keys are split until each streaming multiprocessor has this many programs.
_FEW_TOKENS = 64  # Up to here, tiles are as short as a tensor core allows, to make more of them.
_TILE_BYTES = 16384  # Several tiles of queries, keys or values fit any Ampere GPU's shared memory.
_STAGES = 3
_FLOOR = tl.constexpr(-1e30)  # Minus infinity would turn a row that sees no keys into NaN.


@triton.jit
def _softmax_step(q, k, v, seen, scale, peak, total, acc):
    """Adds one tile of keys to an online softmax, whose state is `peak`, `total` and `acc`."""
    scores = tl.where(seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, _FLOOR)
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights = tl.where(seen, tl.exp(scores - new_peak[:, None]), 0.0)
    rescale = tl.exp(peak - new_peak)
    acc = acc * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
    return new_peak, total * rescale + tl.sum(weights, axis=1), acc


@triton.jit
def _merge_splits(parts, lse, splits, real, TILE_ROWS: tl.constexpr, TILE_SIZE: tl.constexpr):
    """Sums the splits' results, `[splits, TILE_ROWS, TILE_SIZE]`, each weighted by its share of the softmax."""
    rows, split_ids = tl.arange(0, TILE_ROWS), tl.arange(0, _MAX_SPLITS)[:, None]
    logs = tl.load(lse + split_ids * TILE_ROWS + rows[None, :], split_ids < splits, other=_FLOOR)
    peak = tl.max(logs, axis=0)
    total = tl.sum(tl.exp(logs - peak[None, :]), axis=0)
    acc = tl.zeros([TILE_ROWS, TILE_SIZE], tl.float32)
    for base in range(0, splits, 64 // TILE_ROWS):
        for offset in tl.static_range(64 // TILE_ROWS):  # Unrolled, so that the loads overlap.
            places = (base + offset) * TILE_ROWS + rows
            valid = real & (places < splits * TILE_ROWS)
            weight = tl.exp(tl.load(lse + places, valid, other=_FLOOR) - peak)
            part = parts + places[:, None] * TILE_SIZE + tl.arange(0, TILE_SIZE)[None, :]
            acc += tl.load(part, valid[:, None], other=0.0) * weight[:, None]
    return acc / total[:, None]


@triton.jit
def _store(
    acc, out, tokens, heads, real, operand, input_scale, BLOCK: tl.constexpr, PLANES: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_SIZE: tl.constexpr,
):  # fmt: skip
    """Stores `[TILE_ROWS, TILE_SIZE]`, whose rows are the results of `heads` of `tokens`."""
    result, features = acc.to(out.dtype.element_ty), tl.arange(0, TILE_SIZE)[None, :]
    targets = out + ((tokens * HEADS + heads) * SIZE)[:, None] + features
    tl.store(targets, result, real[:, None] & (features < SIZE))
    if operand is not None:
        runs: tl.constexpr = TILE_ROWS * TILE_SIZE // RUN
        offsets = tl.arange(0, TILE_SIZE // RUN)[None, :] * RUN
        starts = (heads * SIZE)[:, None] + offsets
        rows = (tokens[:, None] + tl.zeros_like(offsets)).reshape(runs, 1)
        inside = (real[:, None] & (offsets < SIZE)).reshape(runs, 1)
        store_operand(
            result.reshape(runs, RUN), operand + rows * (HEADS * SIZE), starts.reshape(runs, 1), inside,
            input_scale, HEADS * SIZE, BLOCK, PLANES,
        )  # fmt: skip


@triton.jit(do_not_specialize=["wanted"])
def _attend(
    q, k, v, cache_k, cache_v, scales_k, scales_v, out, parts, lse, counters,
    lengths, cached, page_table, untils, block_starts,
    q_stride, k_stride, v_stride, wanted, scale,
    operand, input_scale, BLOCK: tl.constexpr, PLANES: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SPANS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_SIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`wanted` is the number of programs per KV head that would fill the GPU. See `paged_attention`."""
    kv_head, spans = tl.program_id(0), tl.arange(0, SPANS)
    all_lengths = tl.load(lengths + spans).to(tl.int32)
    all_cached = tl.load(cached + spans).to(tl.int32)
    all_tiles = tl.cdiv(all_lengths * GROUP, TILE_ROWS)
    num_tiles = tl.sum(all_tiles, axis=0)
    splits = tl.minimum(tl.maximum(wanted // num_tiles, 1), _MAX_SPLITS)
    tile, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    if tile >= num_tiles:
        return
    earlier = (tl.cumsum(all_tiles, axis=0) <= tile).to(tl.int32)
    span, first = tl.sum(earlier, axis=0), tl.sum(earlier * all_lengths, axis=0).to(tl.int64)
    length, num_cached = tl.load(lengths + span).to(tl.int32), tl.load(cached + span).to(tl.int32)
    page_table += tl.sum(earlier * tl.cdiv(all_cached, PAGE), axis=0)

    rows = (tile - tl.sum(earlier * all_tiles, axis=0)) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    real = rows < length * GROUP
    tokens, heads = first + rows // GROUP, kv_head * GROUP + rows % GROUP
    until = tl.load(untils + tokens, real, other=0).to(tl.int32)
    since = tl.zeros([TILE_ROWS], tl.int32)
    if WINDOW > 0:
        since = tl.load(block_starts + tokens, real, other=2**30).to(tl.int32) - (WINDOW - 1)
    low, high = tl.maximum(tl.min(since, axis=0), 0), tl.max(until, axis=0)
    share = tl.cdiv(high - low, splits * TILE_KEYS) * TILE_KEYS
    begin = low + split * share
    if begin >= high:
        return
    end = tl.minimum(begin + share, high)

    features = tl.arange(0, TILE_SIZE)[None, :]
    in_head = features < SIZE
    await_inputs(PDL)
    places = (tokens * q_stride + heads * SIZE)[:, None] + features
    queries = tl.load(q + places, real[:, None] & in_head, other=0.0)
    peak = tl.full([TILE_ROWS], _FLOOR, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    acc = tl.zeros([TILE_ROWS, TILE_SIZE], tl.float32)
    cached_end = tl.minimum(end, num_cached)
    for start in range(begin, cached_end, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        valid = keys < cached_end
        pages = tl.load(page_table + keys // PAGE, valid, other=0)
        slot_ids = (pages * KV_HEADS + kv_head) * PAGE + keys % PAGE
        slots = (slot_ids * SIZE)[:, None] + features
        old_k = tl.load(cache_k + slots, valid[:, None] & in_head, other=0)
        old_v = tl.load(cache_v + slots, valid[:, None] & in_head, other=0)
        if scales_k is not None:
            old_k = old_k.to(tl.float32) * tl.load(scales_k + slot_ids, valid, other=0.0)[:, None]
            old_v = old_v.to(tl.float32) * tl.load(scales_v + slot_ids, valid, other=0.0)[:, None]
        peak, total, acc = _softmax_step(
            queries, old_k.to(queries.dtype), old_v.to(queries.dtype),
            valid[None, :] & (keys[None, :] < until[:, None]) & (keys[None, :] >= since[:, None]),
            scale, peak, total, acc,
        )  # fmt: skip
    for start in tl.range(tl.maximum(begin, num_cached), end, TILE_KEYS, num_stages=2):
        keys = start + tl.arange(0, TILE_KEYS)
        valid = keys < end
        own, columns = (first + keys - num_cached)[:, None], kv_head * SIZE + features
        peak, total, acc = _softmax_step(
            queries,
            tl.load(k + own * k_stride + columns, valid[:, None] & in_head, other=0.0),
            tl.load(v + own * v_stride + columns, valid[:, None] & in_head, other=0.0),
            valid[None, :] & (keys[None, :] < until[:, None]) & (keys[None, :] >= since[:, None]),
            scale, peak, total, acc,
        )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)  # This split held no key that the row sees.
    acc /= total[:, None]
    if high - low > share:
        used, slot = tl.cdiv(high - low, share), kv_head * wanted + tile * splits
        parts, lse = parts + slot * (TILE_ROWS * TILE_SIZE), lse + slot * TILE_ROWS
        mine = split * TILE_ROWS + tl.arange(0, TILE_ROWS)
        tl.store(parts + mine[:, None] * TILE_SIZE + features, acc, real[:, None])
        tl.store(lse + mine, peak + tl.log(total))
        if arrives_last(counters + slot, used):
            merged = _merge_splits(parts, lse, used, real, TILE_ROWS, TILE_SIZE)
            _store(
                merged, out, tokens, heads, real, operand, input_scale, BLOCK, PLANES,
                KV_HEADS * GROUP, SIZE, TILE_ROWS, TILE_SIZE,
            )  # fmt: skip
    else:
        _store(
            acc, out, tokens, heads, real, operand, input_scale, BLOCK, PLANES,
            KV_HEADS * GROUP, SIZE, TILE_ROWS, TILE_SIZE,
        )  # fmt: skip


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_cache: tuple[Tensor, Tensor],
    packed: Mapping[str, Tensor],
    config: AttentionConfig,
    target: Target,
    scales: tuple[Tensor, Tensor] | None = None,
    operand: Operand = NO_OPERAND,
) -> Tensor:
    """Attends for spans laid out by `pack_ragged`, after the rotary embedding. Padding rows are undefined.

    `q` and the result are `[tokens, query_width]`, and `k` and `v` are `[tokens, kv_width]`. Each of `kv_cache`
    is `[pages, kv_heads, page_size, head_size]`, and each of `scales` is `[pages, kv_heads, page_size, 1]`.
    An `operand` needs a head size that is a multiple of `RUN`.
    """
    spans, kv_heads = len(packed["length"]), config.num_kv_heads
    size, group = config.head_size, config.num_heads // kv_heads
    tile_size = max(16, triton.next_power_of_2(size))
    tile_keys = max(16, min(64, _TILE_BYTES // (tile_size * q.element_size())))
    tile_rows = 16 if len(q) <= _FEW_TOKENS else tile_keys
    max_tiles = len(q) * group // tile_rows + min(spans, len(q))
    wanted = triton.cdiv(_PROGRAMS_PER_SM * target.processors, kv_heads)
    wanted = min(wanted, max_tiles * _MAX_SPLITS.value)

    out = q.new_empty(q.shape)
    parts = q.new_empty((kv_heads, wanted, tile_rows, tile_size), dtype=torch.float32)
    lse = q.new_empty((kv_heads, wanted, tile_rows), dtype=torch.float32)
    _attend[kv_heads, max(max_tiles, wanted)](
        q, k, v, *kv_cache, *(scales or (None, None)), out, parts, lse, target.counters,
        packed["length"], packed["cached"], packed["page_table"], packed["until"],
        packed["block_start"] if config.window else None,
        q.stride(0), k.stride(0), v.stride(0), wanted, config.scale, *operand,
        kv_heads, group, size, kv_cache[0].shape[2], config.window or 0, spans,
        tile_rows, tile_keys, tile_size, num_stages=_STAGES, **target.options,
    )  # fmt: skip
    return out
