"""The GPU sampler: top-k and top-p without a sort, and Gumbel-max sampling in one read of the logits."""

import triton
import triton.language as tl
from torch import Tensor

from mercury_engines import noise

MEASURES = ("token", "best_logit", "confidence", "entropy", "margin")
_TILE = 4096
_SEARCH_TILE = 8192
_PARTS = tl.constexpr(9)
_INF = tl.constexpr(float("inf"))
_MIX_A, _MIX_B = tl.constexpr(noise.MIX_A), tl.constexpr(noise.MIX_B)


@triton.jit
def _mixed(bits, MULTIPLIER: tl.constexpr):
    product = bits * MULTIPLIER
    return product ^ ((product >> 16) & 0xFFFF)


@triton.jit
def _gumbel(ids, high, low):
    """Computes the same noise as `noise.gumbel`, from token ids and the halves of a key."""
    bits = _mixed(_mixed(_mixed(ids, _MIX_B) ^ high, _MIX_A) + low, _MIX_B)
    small = tl.abs(bits.to(tl.float32)) * 2.0**-31
    small = tl.minimum(tl.maximum(small, 2.0**-32), 1 - 2.0**-24)
    # -log(1 - small) is computed by its series where the subtraction would lose the digits that matter.
    series = small * (1 + small * (1 / 2 + small * (1 / 3 + small * (1 / 4 + small / 5))))
    return -tl.log(tl.where(small < 1 / 16, series, -tl.log(1 - small)))


@triton.jit
def _split_at(logits, size, banned, pivot, peak, sharpness, TILE: tl.constexpr):
    """Returns the total weight of the logits from `pivot` up, the least of those, and the greatest other.

    A logit's weight is `exp(sharpness * (logit - peak))`, so a sharpness of 0 counts the logits.
    """
    weight, above = tl.zeros([TILE], tl.float32), tl.full([TILE], _INF, tl.float32)
    below = -above
    for start in range(0, size, TILE):
        ids = start + tl.arange(0, TILE)
        values = tl.load(logits + ids, ids < size, other=-_INF)
        values = tl.where((values > -_INF) & (ids != banned), values, -_INF)
        is_above = (values >= pivot) & (values > -_INF)
        weight += tl.where(is_above, tl.exp((values - peak) * sharpness), 0.0)
        above = tl.minimum(above, tl.where(is_above, values, _INF))
        below = tl.maximum(below, tl.where(is_above, -_INF, values))
    return tl.sum(weight, axis=0), tl.min(above, axis=0), tl.max(below, axis=0)


@triton.jit
def _search(logits, size, banned, low, peak, sharpness, wanted, TILE: tl.constexpr):
    """Bisects for the greatest logit such that those from it up have a total weight of at least `wanted`.

    Both bounds move to logits that occur, so few iterations are needed where those are sparse.
    """
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where(middle > low, middle, high)
        weight, above, below = _split_at(logits, size, banned, pivot, peak, sharpness, TILE)
        low, high = tl.where(weight >= wanted, above, low), tl.where(weight >= wanted, high, below)
    return low


@triton.jit(do_not_specialize=["banned"])
def _floors(logits, settings, out, size, banned, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * size
    temperature, top_k = tl.load(settings + 3 * row), tl.load(settings + 3 * row + 1)
    top_p = tl.load(settings + 3 * row + 2)
    floor = tl.full([], -_INF, tl.float32)
    if (top_k < size) | (top_p < 1):
        _, _, peak = _split_at(logits, size, banned, _INF, 0.0, 0.0, TILE)
        total, floor, _ = _split_at(logits, size, banned, -_INF, peak, 1 / temperature, TILE)
        if top_k < size:
            floor = _search(logits, size, banned, floor, peak, 0.0, top_k, TILE)
            total, _, _ = _split_at(logits, size, banned, floor, peak, 1 / temperature, TILE)
        if top_p < 1:
            floor = _search(logits, size, banned, floor, peak, 1 / temperature, top_p * total, TILE)
    tl.store(out + row, floor)


def floors(logits: Tensor, settings: Tensor, banned: int | None) -> Tensor:
    """Returns `[rows]`: the least logit in each row of `[rows, vocab]` that top-k and then top-p keep.

    `settings` is fp32 `[rows, 3]`: a temperature above 0, top-k and top-p.
    """
    out = logits.new_empty(len(logits))
    _floors[(len(logits),)](
        logits.contiguous(), settings, out, logits.shape[1], -1 if banned is None else banned,
        min(_SEARCH_TILE, triton.next_power_of_2(logits.shape[1])), num_warps=32,
    )  # fmt: skip
    return out


@triton.jit
def _shifted(values, peak, temperature):
    """Returns `(values - peak) / temperature`. A value of minus infinity stays so, even if `peak` is too."""
    return tl.where(values > -_INF, (values - peak) / temperature, -_INF)


@triton.jit(do_not_specialize=["banned", "tempered"])
def _draw_tiles(logits, settings, keys, floors, parts, size, banned, tempered, TILE: tl.constexpr):
    """Reduces one tile of a row's logits to `_PARTS` partial results, `parts[row, tile]`."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = tile * TILE + tl.arange(0, TILE)
    values = tl.load(logits + row * size + ids, ids < size, other=-_INF)
    temperature, is_hot = tl.load(settings + 3 * row), tl.load(keys + 3 * row + 2) > 0
    kept = tl.where(ids == banned, -_INF, values)
    if floors is not None:
        kept = tl.where(kept >= tl.load(floors + row), kept, -_INF)
    kept_peak = tl.max(kept, axis=0)
    scores = _shifted(kept, kept_peak, temperature)
    if is_hot & (tl.load(settings + 3 * row + 1) > 1):
        scores += _gumbel(ids, tl.load(keys + 3 * row), tl.load(keys + 3 * row + 1))
    score, winner = tl.max(scores, axis=0, return_indices=True)
    winner = tl.minimum(tile * TILE + winner, size - 1)

    is_tempered = is_hot & (tempered > 0)
    measured = tl.where(is_tempered, kept, values)
    peak, at = tl.max(measured, axis=0, return_indices=True)
    logs = _shifted(measured, peak, tl.where(is_tempered, temperature, 1.0))
    parts += (row * tl.num_programs(1) + tile) * _PARTS
    tl.store(parts, tl.max(tl.where(values == values, values, _INF), axis=0))
    tl.store(parts + 1, kept_peak)
    tl.store(parts + 2, score)
    tl.store(parts + 3, winner.to(tl.float32))
    tl.store(parts + 4, tl.load(logits + row * size + winner))
    tl.store(parts + 5, peak)
    tl.store(parts + 6, tl.max(tl.where(ids == tile * TILE + at, -_INF, measured), axis=0))
    tl.store(parts + 7, tl.sum(tl.exp(logs), axis=0))
    tl.store(parts + 8, tl.sum(tl.where(logs > -_INF, tl.exp(logs) * logs, 0.0), axis=0))


@triton.jit(do_not_specialize=["tempered"])
def _draw_rows(parts, settings, keys, out, num_tiles, tempered, TILE: tl.constexpr):
    """Merges a row's partial results, `[num_tiles, _PARTS]`, into its `MEASURES`."""
    row, tiles = tl.program_id(0), tl.arange(0, TILE)
    parts += row * num_tiles * _PARTS
    each, real = parts + tiles * _PARTS, tiles < num_tiles
    temperature = tl.load(settings + 3 * row)
    kept_peaks = tl.load(each + 1, real, other=-_INF)
    scores = tl.load(each + 2, real, other=-_INF)
    scores += _shifted(kept_peaks, tl.max(kept_peaks, axis=0), temperature)
    winner_parts = parts + tl.minimum(tl.argmax(scores, axis=0), num_tiles - 1) * _PARTS

    temperature = tl.where((tl.load(keys + 3 * row + 2) > 0) & (tempered > 0), temperature, 1.0)
    peaks = tl.load(each + 5, real, other=-_INF)
    peak, at = tl.max(peaks, axis=0, return_indices=True)
    second = tl.max(tl.where(tiles == at, tl.load(each + 6, real, other=-_INF), peaks), axis=0)
    shifts, totals = _shifted(peaks, peak, temperature), tl.load(each + 7, real, other=0.0)
    total = tl.sum(totals * tl.exp(shifts), axis=0)
    moments = (tl.load(each + 8, real, other=0.0) + totals * shifts) * tl.exp(shifts)
    out += 5 * row
    tl.store(out, tl.load(winner_parts + 3))
    tl.store(out + 1, tl.max(tl.load(each, real, other=-_INF), axis=0))
    tl.store(out + 2, tl.exp(_shifted(tl.load(winner_parts + 4), peak, temperature)) / total)
    tl.store(
        out + 3, tl.log(total) - tl.sum(tl.where(shifts > -_INF, moments, 0.0), axis=0) / total
    )
    tl.store(out + 4, (1 - tl.exp(_shifted(second, peak, temperature))) / total)


def draw(
    logits: Tensor,
    settings: Tensor,
    keys: Tensor,
    floors: Tensor | None,
    banned: int | None,
    tempered: bool,
) -> Tensor:
    """Samples from `[rows, vocab]`, and returns `[rows, len(MEASURES)]` as the CPU sampler defines them.

    `keys` is int32 `[rows, 3]`: the halves of each row's random key, and 1 if the row takes noise. A row with a
    NaN gets an infinite best logit. `floors` and `settings` are as in the function `floors`.
    """
    rows, size = logits.shape
    tile = min(_TILE, triton.next_power_of_2(size))
    tiles = triton.cdiv(size, tile)
    parts = logits.new_empty((rows, tiles, _PARTS.value))
    out = logits.new_empty((rows, len(MEASURES)))
    _draw_tiles[rows, tiles](
        logits.contiguous(), settings, keys, floors, parts, size, -1 if banned is None else banned,
        int(tempered), tile,
    )  # fmt: skip
    _draw_rows[(rows,)](
        parts, settings, keys, out, tiles, int(tempered), triton.next_power_of_2(tiles), num_warps=1
    )
    return out
