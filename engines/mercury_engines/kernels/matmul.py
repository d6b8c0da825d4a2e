"""The matmul kernel, for one weight or grouped by expert. Quantised weights are dequantised in its loop.

The weight is the left operand of each `tl.dot`, since a tensor core takes that one from registers and wants it
at least 64 rows tall. When the tiles are too few to fill the GPU, the input features are split among several
programs (split-K), and the last to finish sums their results in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury_engines.devices import FIRST_WITH_FP8
from mercury_engines.kernels.experts import Tiles
from mercury_engines.kernels.hadamard import PLANES, transformed
from mercury_engines.kernels.launch import Target, arrives_last, await_inputs
from mercury_engines.kernels.tiling import MAX_SPLITS, choose_tiling
from mercury_engines.models.weights import packed
from mercury_engines.models.weights.packed import Packed

_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_GROUP_WORDS = tl.constexpr(packed.GROUP // 4)


@triton.jit
def _levels(
    words, SHIFT: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr, ASSEMBLY: tl.constexpr
):
    """Returns the integer that starts at bit `SHIFT` of each word, as a float.

    A GPU converts integers to floats slowly. But with 0x43 as its high byte, a number n below 128 reads as the
    bf16 value 128 + n, so converting two at a time takes only a mask and a subtraction.
    """
    if ASSEMBLY and KIND == "int4":
        return tl.inline_asm_elementwise(
            """{ .reg .b32 low, one, offset; mov.b32 one, 0x3F803F80; mov.b32 offset, 0xC308C308;
            shr.b32 low, $1, $2; lop3.b32 low, low, 0x000F000F, 0x43004300, 0xEA;
            fma.rn.bf16x2 $0, low, one, offset; }""",
            "=r,r,r,r", [words, SHIFT], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    if ASSEMBLY:
        return tl.inline_asm_elementwise(
            """{ .reg .b32 low, one, offset; mov.b32 one, 0x3F803F80;
            shr.b32 low, $1, $2; lop3.b32 offset, low, 0x00800080, 0xC300C300, 0xEA;
            lop3.b32 low, low, 0x007F007F, 0x43004300, 0xEA; fma.rn.bf16x2 $0, low, one, offset; }""",
            "=r,r,r,r", [words, SHIFT], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    if KIND == "int4":
        return (((words >> SHIFT) & 15) - 8).to(dtype)
    return (words >> SHIFT).to(tl.int8).to(dtype)


@triton.jit(do_not_specialize=["num_rows", "splits"])
def _matmul(
    x, weights, scales, input_scale, out, parts, counters, experts, begins, ends,
    num_rows, num_outputs, width, row_stride, splits,
    KIND: tl.constexpr, GROUPED: tl.constexpr, SPLIT: tl.constexpr, WHOLE: tl.constexpr,
    ASSEMBLY: tl.constexpr, STAGES: tl.constexpr, PLANES: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """`weights` is `[num_outputs, width]` for each expert, where `width` counts stored words, not features."""
    share = tl.cdiv(tl.cdiv(width, TILE_WIDTH), splits) * TILE_WIDTH
    first = tl.program_id(2) * share
    last = tl.minimum(first + share, width)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    # Spare rows and outputs repeat the last real one, so that the loop needs no mask for them.
    weight_rows = tl.minimum(outputs, num_outputs - 1).to(tl.int64)
    await_inputs(PDL)
    begin, end = tl.program_id(0) * TILE_ROWS, num_rows
    if GROUPED:
        begin = tl.load(begins + tl.program_id(0)).to(tl.int32)
        end = tl.load(ends + tl.program_id(0)).to(tl.int32)
        if begin >= end:
            return
        weight_rows += tl.load(experts + tl.program_id(0)) * num_outputs
    rows = begin + tl.arange(0, TILE_ROWS)
    offsets = tl.arange(0, TILE_WIDTH)
    left = weights + weight_rows[:, None] * width + offsets[None, :]
    right = x + rows.to(tl.int64)[None, :] * row_stride + offsets[:, None]

    total = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for start in tl.range(first, last, TILE_WIDTH, num_stages=STAGES):
        start = tl.multiple_of(start, TILE_WIDTH)
        left_over = TILE_WIDTH if WHOLE else width - start
        inside = offsets < left_over
        tile = tl.load(left + start, inside[None, :], other=0.0)
        if KIND == "int4":
            count: tl.constexpr = TILE_WIDTH // _GROUP_WORDS
            per_row = tl.multiple_of(width // _GROUP_WORDS, count if WHOLE else 1)
            groups = tl.multiple_of(start // _GROUP_WORDS, count) + tl.arange(0, count)[None, :]
            steps = tl.load(
                scales + weight_rows[:, None] * per_row + groups,
                tl.arange(0, count)[None, :] < left_over // _GROUP_WORDS,
                other=0.0,
            )
            steps = steps.to(x.dtype.element_ty)[:, :, None]
            steps = steps.broadcast_to(TILE_OUTPUTS, count, _GROUP_WORDS).reshape(tile.shape)
        for plane in tl.static_range(PLANES):
            inputs = tl.load(
                right + plane * width + start, inside[:, None] & (rows < end)[None, :], other=0.0
            )
            levels = tile
            if PLANES > 1:
                levels = _levels(tile, plane * 16 // PLANES, KIND, inputs.dtype, ASSEMBLY)
            if KIND == "int4":
                levels *= steps
            if KIND == "fp8" and input_scale is None:
                levels = levels.to(inputs.dtype)
            if input_scale is not None:
                # Hopper sums fp8 products in too few bits for a long total.
                total = tl.dot(levels, inputs, total, max_num_imprecise_acc=TILE_WIDTH)
            else:
                total = tl.dot(levels, inputs, total, input_precision="ieee")

    if KIND == "int8" or KIND == "fp8":
        total *= tl.load(scales + weight_rows).to(tl.float32)[:, None]
    if input_scale is not None:
        total *= tl.load(input_scale)
    places = rows.to(tl.int64)[None, :] * num_outputs + outputs[:, None]
    real = (rows < end)[None, :] & (outputs < num_outputs)[:, None]
    if SPLIT:
        tl.store(parts + tl.program_id(2) * num_rows * num_outputs + places, total, real)
        counter = counters + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if arrives_last(counter, splits):
            total = tl.zeros_like(total)
            for split in tl.static_range(_MAX_SPLITS):
                part = parts + split * num_rows * num_outputs + places
                filled = real & (rows < tl.where(split < splits, end, 0))[None, :]
                total += tl.load(part, filled, other=0.0, cache_modifier=".cg")
            tl.store(out + places, total.to(out.dtype.element_ty), real)
    else:
        tl.store(out + places, total.to(out.dtype.element_ty), real)


def supports(weight: Packed, target: Target) -> bool:
    has_type = weight.precision != "fp8" or target.capability >= FIRST_WITH_FP8
    return has_type and weight.values.shape[-1] % 16 == 0


def matmul(
    x: Tensor,
    weight: Tensor | Packed,
    target: Target,
    tiles: Tiles | None = None,
    dtype: torch.dtype | None = None,
    operand: Tensor | None = None,
) -> Tensor:
    """Multiplies `[rows, inputs]` by a weight, `[outputs, inputs]`, giving `[rows, outputs]`.

    With `tiles`, the rows are sorted by expert and the weight is `[experts, outputs, inputs]`. The caller must
    add a quantised weight's low-rank part, and may supply its `operand`, which is `x` already transformed.
    """
    out_dtype, kind = dtype or x.dtype, "dense"
    if isinstance(weight, Packed):
        kind, scales, input_scale = weight.precision, weight.scales, weight.input_scale
        values = weight.values.view(torch.int16) if kind != "fp8" else weight.values
        x = transformed(x, weight, target) if operand is None else operand
    else:
        values, scales, input_scale = weight, None, None
    outputs, width = values.shape[-2:]
    tiling = choose_tiling(
        kind, len(x), outputs, width * values.element_size(), target, tiles and tiles.size
    )
    tile_width = tiling.row_bytes // values.element_size()
    out = parts = x.new_empty((len(x), outputs), dtype=out_dtype)
    if tiling.splits > 1:
        parts = x.new_empty((tiling.splits, len(x), outputs), dtype=torch.float32)
    row_tiles = len(tiles.experts) if tiles else triton.cdiv(len(x), tiling.rows)
    _matmul[row_tiles, triton.cdiv(outputs, tiling.outputs), tiling.splits](
        x, values, scales, input_scale, out, parts, target.counters,
        *((tiles.experts, tiles.begins, tiles.ends) if tiles else (None,) * 3),
        len(x), outputs, width, x.stride(0), tiling.splits,
        kind, tiles is not None, tiling.splits > 1, width % tile_width == 0,
        target.is_compiled and x.dtype == torch.bfloat16, tiling.stages, PLANES[kind],
        tiling.rows, tiling.outputs, tile_width,
        num_warps=tiling.warps, num_stages=tiling.stages, **target.options,
    )  # fmt: skip
    return out
