"""Applies a quantised weight's Hadamard transform to the activations, as `Packed.operand` does.

The kernels whose result feeds a matmul end with `store_operand`, so the transform seldom needs its own launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mercury_engines.kernels.launch import Target, await_inputs
from mercury_engines.models.weights import packed
from mercury_engines.models.weights.packed import Packed

RUN = tl.constexpr(packed.MAX_HADAMARD_BLOCK)
MIN_RUNS = 16
"""`store_operand` takes at least this many runs of `RUN` features, to fill a tensor core."""
_FP8_LIMIT = tl.constexpr(packed.MAX_LEVEL["fp8"])
_TILE = 2048
PLANES = {"int4": 4, "int8": 2, "fp8": 1, "dense": 1}
"""The number of weights that the matmul kernel unpacks from each stored word."""


class Operand(NamedTuple):
    """Where and how to store activations for a quantised matmul. The default stores nothing."""

    out: Tensor | None = None
    input_scale: Tensor | None = None
    block: int = 1
    planes: int = 1

    @classmethod
    def of(cls, weight: Packed, rows: int, like: Tensor) -> "Operand":
        """Allocates `[rows, inputs]`, in fp8 or in the dtype of `like`."""
        width = weight.values.shape[-1] * (2 if weight.precision == "int4" else 1)
        dtype = like.dtype if weight.input_scale is None else torch.float8_e4m3fn
        out = like.new_empty((rows, width), dtype=dtype)
        return cls(out, weight.input_scale, weight.hadamard_block(width), PLANES[weight.precision])


NO_OPERAND = Operand()


@triton.jit
def store_operand(
    values, rows, starts, real, input_scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PLANES: tl.constexpr,
):  # fmt: skip
    """Transforms `[runs, RUN]` values. Each run has a pointer to its row, and its first feature's index there.

    Feature i of a row is stored in plane `i % PLANES`. Plane p multiplies part p of each weight word.
    """
    across = tl.arange(0, RUN)
    plane, place = across // (RUN // PLANES), across % (RUN // PLANES)
    features = place * PLANES + plane
    # A Hadamard matrix is negative where its row and its column share an odd number of bits.
    shared = across[:, None] & features[None, :] & (BLOCK - 1)
    shared ^= shared >> 4
    signs = 1 - 2 * ((0x6996 >> (shared & 15)) & 1)
    matrix = tl.where(across[:, None] // BLOCK == features[None, :] // BLOCK, signs, 0)
    transformed = tl.dot(values, matrix.to(values.dtype), input_precision="ieee") * BLOCK**-0.5
    if input_scale is not None:
        transformed = transformed.to(values.dtype).to(tl.float32) / tl.load(input_scale)
        transformed = tl.clamp(transformed, -_FP8_LIMIT, _FP8_LIMIT, tl.PropagateNan.ALL)
    places = starts // PLANES + place[None, :]
    targets = rows + plane[None, :] * (WIDTH // PLANES) + places
    tl.store(targets, transformed.to(targets.dtype.element_ty), real & (places < WIDTH // PLANES))


@triton.jit
def store_row_operand(
    values, out, row, first, input_scale,
    WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, PLANES: tl.constexpr,
):  # fmt: skip
    """Does `store_operand` for `TILE` features of one row, from `first`. Those beyond the row must be zero."""
    starts = first + tl.arange(0, TILE // RUN)[:, None] * RUN
    store_operand(
        values.reshape(TILE // RUN, RUN), out + row * WIDTH, starts, starts < WIDTH, input_scale,
        WIDTH, BLOCK, PLANES,
    )  # fmt: skip


@triton.jit
def _transform(
    x, row_stride, out, input_scale, BLOCK: tl.constexpr, PLANES: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    columns = first + tl.arange(0, TILE)
    await_inputs(PDL)
    values = tl.load(x + row * row_stride + columns, columns < WIDTH, other=0.0)
    store_row_operand(values, out, row, first, input_scale, WIDTH, TILE, BLOCK, PLANES)


def transformed(x: Tensor, weight: Packed, target: Target) -> Tensor:
    """Transforms `x`, `[rows, inputs]`, for the matmul kernel: scaled to fp8, or reordered into planes."""
    (rows, width), operand = x.shape, Operand.of(weight, len(x), x)
    _transform[rows, triton.cdiv(width, _TILE)](
        x, x.stride(0), *operand, width, _TILE, **target.options
    )
    assert operand.out is not None
    return operand.out
