"""Reads weights that AWQ, GPTQ or compressed-tensors quantised, keeping their levels and scales.

Such a weight is `(levels - zeros) * scales`. Where the kernels have a layout that holds it exactly, it becomes
a `Packed`. Otherwise it is multiplied out, which takes more memory but rounds nothing again.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.sources.imported_format import ADVICE, ImportedFormat
from mercury_engines.models.weights.checkpoint import FLOAT_DTYPES, Checkpoint
from mercury_engines.models.weights.packed import (
    GROUP,
    MAX_LEVEL,
    Packed,
    can_quantise,
    pack_nibbles,
)

_VALUES = ("qweight", "weight_packed", "weight")
_SCALES = ("scales", "weight_scale", "weight_scale_inv")
_ZEROS = ("qzeros", "weight_zero_point")
_GROUPS = ("g_idx", "weight_g_idx")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that holds each of its eight outputs.
_FLOATS = {"F8_E4M3": "fp8", "F8_E5M2": "bf8"}  # No kernel has the second, so it is multiplied out.
_LEVEL_DTYPES = ("I32", "I8", *_FLOATS)
_OF_ACTIVATIONS = (".input_scale", ".input_zero_point", ".output_scale", ".activation_scale")
_BLOCK_MULTIPLE = 16


class _StoredLayout(NamedTuple):
    """What a stored matrix's shapes say of it."""

    outputs: int
    inputs: int
    precision: str
    groups: int
    block: tuple[int, int]
    """The outputs and inputs that share a scale. The last block of a row or a column may be smaller."""
    is_in_order: bool
    """Whether each group is a run of inputs. Activation ordering scatters them."""


class _Matrix(NamedTuple):
    """One stored matrix, in the same form for every format."""

    levels: Tensor  # `[outputs, inputs]`, signed.
    scales: Tensor  # `[outputs, groups]`, as is `zeros`.
    zeros: Tensor
    group_of: Tensor  # `[inputs]`

    def dequantised(self) -> Tensor:
        levels = self.levels.float() - self.zeros[:, self.group_of]
        return levels * self.scales.float()[:, self.group_of]


class ImportedCheckpoint(Checkpoint):
    """A checkpoint in which some matrices are stored as several tensors."""

    def __init__(self, folder: Path, config: DecoderConfig, stored: ImportedFormat) -> None:
        self._format = stored
        self._layouts: dict[str, _StoredLayout] = {}
        super().__init__(folder, config)

    @property
    def is_ragged(self) -> bool:
        """Whether the last block of some matrix has fewer inputs than the others."""
        return any(layout.inputs % layout.block[1] for layout in self._layouts.values())

    def parts(self, name: str) -> list[Tensor]:
        return [
            self._matrix(part).dequantised() if part in self._layouts else self._files.read(part)
            for part in self._parts[name]
        ]

    def precision_of(self, name: str) -> str | None:
        """Returns the precision in which the kernels hold a weight exactly, if there is one."""
        layouts = [self._layouts.get(part) for part in self._parts[name]]
        first, *others = {
            (each.precision, each.block[1], each.is_in_order) if each else None for each in layouts
        }
        if first is None or others or not can_quantise("int4", name, self._shapes[name]):
            return None
        precision, size, is_in_order = first
        inputs = self._shapes[name][-1]
        fits = inputs % size == size % GROUP == 0 if precision == "int4" else size == inputs
        return precision if fits and is_in_order and precision in MAX_LEVEL else None

    def packed(self, name: str) -> Packed | None:
        if (precision := self.precision_of(name)) is None:
            return None
        *rows, inputs = self._shapes[name]
        matrices = [self._matrix(part) for part in self._parts[name]]
        levels, scales, zeros = (
            torch.cat([matrix[field] for matrix in matrices]).view(*rows, -1) for field in range(3)
        )
        if precision == "int4":
            values = pack_nibbles((levels + 8).to(torch.uint8))
            each = scales.repeat_interleave(inputs // GROUP // scales.shape[-1], dim=-1)
            packed = Packed(values, each, is_rotated=False)
        else:
            packed = Packed(levels, scales.float(), is_rotated=False)
        if not zeros.any():
            return packed
        # Zero points subtract a multiple of each group's sum of inputs, which is a low-rank term.
        sums = torch.eye(scales.shape[-1]).repeat_interleave(inputs // scales.shape[-1], dim=1)
        return replace(packed, down=sums, up=-zeros * scales.float())

    def _stored_shape(self, part: str, inputs: int) -> tuple[int, ...] | None:
        scales, values = self._find(part, _SCALES), self._find(part, _VALUES)
        if not (scales and values):
            return super()._stored_shape(part, inputs)
        (rows, columns), scale_shape = self._files.shapes[values], self._files.shapes[scales]
        if values.endswith(".qweight"):
            groups, outputs = scale_shape
            words = rows * columns
        else:
            groups, outputs = scale_shape[1] if len(scale_shape) == 2 else 1, rows
            words = rows * columns if values.endswith("_packed") else 0
        if words and 32 * words not in (4 * inputs * outputs, 8 * inputs * outputs):
            return rows, columns
        dtypes = self._files.dtypes[values], self._files.dtypes[scales]
        if dtypes[0] not in _LEVEL_DTYPES or dtypes[1] not in (*FLOAT_DTYPES, "F8_E8M0"):
            raise MercuryError(
                f"{values} is stored as {dtypes[0]} with scales in {dtypes[1]}, which is not supported; "
                + ADVICE
            )
        precision = _FLOATS.get(dtypes[0], f"int{32 * words // (inputs * outputs) or 8}")
        order = self._find(part, _GROUPS)
        is_in_order = not order or bool((self._files.read(order).diff() >= 0).all())
        if not words and columns != inputs:
            return outputs, columns
        heights, widths = ({block[axis] for block in self._format.blocks} for axis in (0, 1))
        block = (
            _block_size(scales, outputs, math.prod(scale_shape) // groups, heights),
            _block_size(scales, inputs, groups, widths),
        )
        self._layouts[part] = _StoredLayout(outputs, inputs, precision, groups, block, is_in_order)
        return outputs, inputs

    def _float_parts(self) -> list[str]:
        return [part for part in super()._all_parts() if part not in self._layouts]

    def _is_needless(self, scale: str) -> bool:
        return scale.endswith(_OF_ACTIVATIONS) or super()._is_needless(scale)

    def _all_parts(self) -> list[str]:
        names: list[str] = []
        for part in super()._all_parts():
            found = (self._find(part, kind) for kind in (_VALUES, _SCALES, _ZEROS, _GROUPS))
            names += filter(None, found) if part in self._layouts else [part]
        return names

    def _find(self, part: str, suffixes: tuple[str, ...]) -> str | None:
        names = (f"{part.removesuffix('.weight')}.{suffix}" for suffix in suffixes)
        return next((name for name in names if name in self._files.shapes), None)

    def _read(self, part: str, suffixes: tuple[str, ...]) -> Tensor | None:
        name = self._find(part, suffixes)
        return self._files.read(name) if name else None

    def _matrix(self, part: str) -> _Matrix:
        layout, method = self._layouts[part], self._format.method
        levels, scales, zeros = (self._read(part, kind) for kind in (_VALUES, _SCALES, _ZEROS))
        assert levels is not None
        assert scales is not None
        bits = int(layout.precision[-1])
        if method in ("awq", "gptq"):
            if zeros is None:
                raise MercuryError(f"the checkpoint lacks the zero points of {part}")
            zeros = _unpacked(zeros, bits, method, self._format.zero_offset).T
            levels = (
                _unpacked(levels, bits, method).T if method == "awq" else _unpacked(levels.T, bits)
            )
            scales = scales.T
        else:
            levels = _unpacked(levels, bits) if levels.dtype == torch.int32 else levels
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = _unpacked(zeros.T, bits).T[: layout.outputs]
            scales = _for_each_output(scales, layout)
            zeros = scales.new_zeros(1) if zeros is None else _for_each_output(zeros, layout)
        group_of = self._read(part, _GROUPS)
        if group_of is None or group_of.min() < 0:
            group_of = torch.arange(layout.inputs) // layout.block[1]
        return _Matrix(levels, scales, zeros.float().expand_as(scales), group_of.long())


def _for_each_output(tensor: Tensor, layout: _StoredLayout) -> Tensor:
    """Expands the scales or zeros of a whole matrix, or of its blocks, to `[outputs, groups]`."""
    return tensor.reshape(-1, layout.groups)[torch.arange(layout.outputs) // layout.block[0]]


def _block_size(scales: str, length: int, count: int, declared: set[int]) -> int:
    """Returns the size of the `count` blocks that cover one axis of a matrix.

    The shapes alone do not say it: 8 blocks cover 960 inputs whether they are 120 or 128 wide.
    """
    if count in (1, length):
        return length // count
    fitting = [size for size in declared if size > 0 and math.ceil(length / size) == count]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting and length % (count * _BLOCK_MULTIPLE) == 0:  # A layer may have its own size.
        return length // count
    raise MercuryError(
        f"{scales} has {count} scales for {length} weights, and the config does not say how many "
        "share each; correct the weight_block_size or group_size of its quantization_config"
    )


def _unpacked(words: Tensor, bits: int, method: str = "", offset: int = 0) -> Tensor:
    """Turns `[rows, words]` of unsigned fields into signed int8 levels, `[rows, words * 32 / bits]`."""
    fields = words.contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(-2)
    if method == "awq":
        fields = fields.unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2)
    levels: Tensor = ((fields + offset) & (2**bits - 1)) - 2 ** (bits - 1)
    return levels.view(torch.int8)
