"""Routes tokens to experts and back. No shape depends on the routing, so CUDA graphs can capture it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury_engines.kernels.launch import Target, await_inputs
from mercury_engines.models.config import MoeConfig

_TILE = 512


@triton.jit
def _route(
    logits, bias, gains, experts, weights, scale, bias_stride,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALISE: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, ids = tl.program_id(0), tl.arange(0, TILE)
    real = ids < EXPERTS
    await_inputs(PDL)
    scores = tl.load(logits + row * EXPERTS + ids, real, other=float("-inf"))
    scores = tl.sigmoid(scores) if SIGMOID else tl.softmax(scores)
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + row * bias_stride + ids, real, other=0.0)
    # Padding rows may hold NaN, and must still be routed to experts that exist.
    ranking = tl.where(real & (ranking == ranking), ranking, float("-inf"))
    if TOP_GROUPS < GROUPS:  # A group's merit is the sum of its two best experts' scores.
        groups, merits = ids // (EXPERTS // GROUPS), tl.full([TILE], float("-inf"), tl.float32)
        for group in range(GROUPS):
            members = tl.where(groups == group, ranking, float("-inf"))
            best, at = tl.max(members, axis=0, return_indices=True)
            second = tl.max(tl.where(ids == at, float("-inf"), members), axis=0)
            merits = tl.where(groups == group, best + second, merits)
        kept = ids < 0
        for _ in range(TOP_GROUPS):
            kept |= groups == tl.argmax(tl.where(kept, float("-inf"), merits), axis=0) // (
                EXPERTS // GROUPS
            )
        ranking = tl.where(kept, ranking, float("-inf"))
    ranks = tl.full([TILE], TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = tl.max(ranking, axis=0)
        at = tl.min(tl.where((ranking == best) & (ranks == TOP_K), ids, TILE), axis=0)
        ranks = tl.where(ids == at, rank, ranks)
        ranking = tl.where(ids == at, float("-inf"), ranking)
    chosen = ranks < TOP_K
    if NORMALISE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), axis=0)
    if gains is not None:
        scores *= tl.load(gains + ids, real, other=0.0)
    tl.store(experts + row * TOP_K + ranks, ids, chosen)
    tl.store(weights + row * TOP_K + ranks, scores * scale, chosen)


def route(
    logits: Tensor, bias: Tensor | None, gains: Tensor | None, moe: MoeConfig, target: Target
) -> tuple[Tensor, Tensor]:
    """Turns fp32 router logits, `[tokens, experts]`, into expert ids and weights, each `[tokens, top_k]`.

    `bias` is `[experts]`, or `[tokens, experts]`.
    """
    weights = logits.new_empty((len(logits), moe.top_k))
    experts = torch.empty_like(weights, dtype=torch.int32)
    _route[(len(logits),)](
        logits, bias, gains, experts, weights, moe.scale,
        moe.num_experts if bias is not None and bias.dim() == 2 else 0,
        moe.num_experts, moe.top_k, moe.num_groups, moe.top_groups, moe.sigmoid, moe.normalise,
        triton.next_power_of_2(moe.num_experts), num_warps=1, **target.options,
    )  # fmt: skip
    return experts, weights


class Tiles(NamedTuple):
    """The (token, expert) choices, sorted by expert and cut into tiles of one expert. Spare tiles are empty."""

    sources: Tensor  # `[tokens * top_k]`: the token of each sorted choice.
    places: Tensor  # `[tokens, top_k]`: the index of each choice once sorted.
    experts: Tensor  # `[tiles]`: the expert of each tile.
    begins: Tensor  # `[tiles]`: the tile's first sorted choice.
    ends: Tensor  # `[tiles]`: the end of its expert's choices.
    size: int  # The rows in a tile.


@triton.jit(do_not_specialize=["count", "num_tiles"])
def _tile_by_expert(
    choices, sources, places, experts, begins, ends, count, num_tiles,
    TOP_K: tl.constexpr, SIZE: tl.constexpr, BINS: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Sorts `choices`, `[count]`, by counting, with one program for each expert."""
    expert, bins, offsets = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, TILE)
    await_inputs(PDL)
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, count, TILE):
        counts += tl.histogram(
            tl.load(choices + start + offsets, start + offsets < count, other=0), BINS
        )
    counts -= tl.where(bins == 0, tl.cdiv(count, TILE) * TILE - count, 0)
    begin = tl.sum(tl.where(bins < expert, counts, 0), axis=0)
    end = begin + tl.sum(tl.where(bins == expert, counts, 0), axis=0)
    first = tl.sum(tl.where(bins < expert, tl.cdiv(counts, SIZE), 0), axis=0)
    last = tl.where(expert == tl.num_programs(0) - 1, num_tiles, first + tl.cdiv(end - begin, SIZE))
    for start in range(first, last, TILE):
        tiles = start + offsets
        tl.store(experts + tiles, expert, tiles < last)
        tl.store(begins + tiles, begin + (tiles - first) * SIZE, tiles < last)
        tl.store(ends + tiles, end, tiles < last)
    for start in range(0, count, TILE):
        own = tl.load(choices + start + offsets, start + offsets < count, other=-1) == expert
        sorted_at = begin + tl.cumsum(own.to(tl.int32), axis=0) - 1
        tl.store(places + start + offsets, sorted_at, own)
        tl.store(sources + sorted_at, (start + offsets) // TOP_K, own)
        begin += tl.sum(own.to(tl.int32), axis=0)


def tile_by_expert(choices: Tensor, num_experts: int, target: Target) -> Tiles:
    """Sorts and tiles `choices`, the int32 expert ids, `[tokens, top_k]`."""
    count = choices.numel()
    size = 16 if count <= 16 * num_experts else 64
    num_tiles = count // size + min(num_experts, count)
    shapes = ((count,), choices.shape, *[(num_tiles,)] * 3)
    sources, places, experts, begins, ends = map(choices.new_empty, shapes)
    _tile_by_expert[(num_experts,)](
        choices, sources, places, experts, begins, ends, count, num_tiles,
        choices.shape[1], size, max(32, triton.next_power_of_2(num_experts)), _TILE,
        num_warps=8, **target.options,
    )  # fmt: skip
    return Tiles(sources, places, experts, begins, ends, size)


@triton.jit
def _combine(
    outputs, places, weights, out,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs(PDL)
    total = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        source = outputs + tl.load(places + row * TOP_K + rank).to(tl.int64) * WIDTH + columns
        part = tl.load(source, columns < WIDTH, other=0.0).to(tl.float32)
        total += part * tl.load(weights + row * TOP_K + rank)
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)


def combine(outputs: Tensor, tiles: Tiles, weights: Tensor, target: Target) -> Tensor:
    """Sums each token's weighted expert outputs: `[tokens * top_k, hidden]` to `[tokens, hidden]`."""
    # The order is fixed, because atomic adds would round differently from run to run.
    (rows, top_k), width = weights.shape, outputs.shape[1]
    out = outputs.new_empty((rows, width))
    _combine[rows, triton.cdiv(width, _TILE)](
        outputs, tiles.places, weights, out, top_k, width, _TILE, **target.options
    )
    return out
