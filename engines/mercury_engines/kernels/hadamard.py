"""Applies a quantised weight's Hadamard transform to the activations: `Packed.operand` in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury_engines.kernels.launch import Target, await_inputs
from mercury_engines.models import packed
from mercury_engines.models.packed import Packed

_RUN = tl.constexpr(packed.MAX_HADAMARD_BLOCK)
_FP8_LIMIT = tl.constexpr(packed.MAX_LEVEL["fp8"])
_TILE_RUNS = 32
PLANES = {"int4": 4, "int8": 2, "fp8": 1, "dense": 1}
"""The number of weights that the matmul kernel unpacks from each stored word."""


@triton.jit
def _operand(
    x, input_scale, out, row_stride, gain,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PLANES: tl.constexpr, TILE_RUNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Stores feature i of a row in plane `i % PLANES`. Plane p multiplies part p of each weight word."""
    across = tl.arange(0, _RUN)
    plane, place = across // (_RUN // PLANES), across % (_RUN // PLANES)
    features = place * PLANES + plane
    # A Hadamard matrix is negative where its row and its column share an odd number of bits.
    shared = across[:, None] & features[None, :] & (BLOCK - 1)
    shared ^= shared >> 4
    signs = 1 - 2 * ((0x6996 >> (shared & 15)) & 1)
    matrix = tl.where(across[:, None] // BLOCK == features[None, :] // BLOCK, signs, 0)
    matrix = matrix.to(x.dtype.element_ty)

    row = tl.program_id(0).to(tl.int64)
    starts = (tl.program_id(1) * TILE_RUNS + tl.arange(0, TILE_RUNS))[:, None] * _RUN
    await_inputs(PDL)
    columns = starts + across[None, :]
    values = tl.load(x + row * row_stride + columns, columns < WIDTH, other=0.0)
    transformed = tl.dot(values, matrix, input_precision="ieee") * gain
    if input_scale is not None:
        transformed = transformed.to(x.dtype.element_ty).to(tl.float32) / tl.load(input_scale)
        transformed = tl.clamp(transformed, -_FP8_LIMIT, _FP8_LIMIT, tl.PropagateNan.ALL)
    places = starts // PLANES + place[None, :]
    targets = out + row * WIDTH + plane[None, :] * (WIDTH // PLANES) + places
    tl.store(targets, transformed.to(out.dtype.element_ty), places < WIDTH // PLANES)


def operand(x: Tensor, weight: Packed, target: Target) -> Tensor:
    """Transforms `x`, `[rows, inputs]`, for the matmul kernel: scaled to fp8, or reordered into planes."""
    rows, width = x.shape
    block = weight.hadamard_block(width)
    dtype = torch.float8_e4m3fn if weight.input_scale is not None else x.dtype
    out = x.new_empty(x.shape, dtype=dtype)
    _operand[rows, triton.cdiv(width, _TILE_RUNS * packed.MAX_HADAMARD_BLOCK)](
        x, weight.input_scale, out, x.stride(0), block**-0.5,
        width, block, PLANES[weight.precision], _TILE_RUNS, **target.options,
    )  # fmt: skip
    return out
