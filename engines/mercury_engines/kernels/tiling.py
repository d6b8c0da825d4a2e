"""Chooses the matmul kernel's tile sizes."""

from typing import NamedTuple

import triton

from mercury_engines.kernels.launch import Target

MAX_SPLITS = 8


class Tiling(NamedTuple):
    """A matmul's launch configuration. `splits` is the number of programs that share a tile (split-K)."""

    rows: int
    outputs: int
    row_bytes: int  # The bytes of each output's weights that one iteration of the loop reads.
    stages: int
    warps: int = 4
    splits: int = 1


_FLOAT_TILINGS = (
    Tiling(8, 64, 256, 5),
    Tiling(16, 64, 256, 4),
    Tiling(32, 64, 256, 3),
    Tiling(64, 64, 128, 4),
    Tiling(128, 128, 128, 3, 8),
)
_TILINGS = {
    "dense": _FLOAT_TILINGS,
    "fp8": _FLOAT_TILINGS,
    "int8": (
        Tiling(8, 64, 256, 3),
        Tiling(16, 64, 256, 3),
        Tiling(32, 64, 128, 4),
        Tiling(64, 64, 128, 3),
        Tiling(128, 128, 64, 3),
    ),
    "int4": (
        Tiling(8, 64, 128, 4),
        Tiling(16, 64, 128, 3),
        Tiling(32, 64, 64, 4),
        Tiling(64, 64, 64, 4),
        Tiling(128, 128, 32, 4),
    ),
}


def choose_tiling(
    kind: str, rows: int, outputs: int, row_bytes: int, target: Target, expert_rows: int | None
) -> Tiling:
    """`expert_rows` is the height of a tile if the rows are grouped by expert, and otherwise None."""
    tilings = _TILINGS[kind]
    tiling = next((each for each in tilings if each.rows >= (expert_rows or rows)), tilings[-1])
    if expert_rows:
        return tiling
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.outputs)
    wanted = (3 if tiling.rows <= 32 else 1) * target.processors // tiles
    splits = max(1, min(wanted, MAX_SPLITS, row_bytes // tiling.row_bytes // 2))
    return tiling._replace(splits=splits)
