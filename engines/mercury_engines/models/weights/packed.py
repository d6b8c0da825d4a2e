"""Weights quantised to 8 or 4 bits.

A few channels of a transformer's activations are far larger than the rest, so one scale per row leaves the
others almost no bits. Both operands of each matmul are therefore first rotated by a block Hadamard matrix. That
spreads the outliers and, being orthogonal, leaves the result unchanged. The matrix is its own inverse.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

GROUP = 32
"""In int4, this many inputs of one output share a scale. Other precisions have one scale per output."""
GROUP_SIZES = (GROUP, 64, 128)
"""What int4 may be rounded in. Data-centre TensorRT lists only the last two."""
MAX_LEVEL = {"int8": 127.0, "fp8": 448.0, "int4": 7.0}
"""The largest level of each precision. A level is a quantised value before scaling. int4 also has -8."""
STORAGE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.uint8}
PARTS = ("scales", "input_scale", "down", "up")
MAX_HADAMARD_BLOCK = 64
# The candidates for a group's largest magnitude divided by its scale.
_INT4_PEAK_LEVELS = (6.5, 7.0, 7.25, 7.5, 7.75, 8.0, 8.5, 9.0)


@cache
def hadamard(features: int, device: torch.device | None = None) -> Tensor:
    """Returns the `[block, block]` matrix that rotates each block of a row of `features` elements."""
    with torch.inference_mode(False):  # The matrix is cached, and autograd may use it later.
        matrix = torch.ones(1, 1)
        while len(matrix) < math.gcd(features, MAX_HADAMARD_BLOCK):
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        return (matrix / math.sqrt(len(matrix))).to(device)


def hadamard_rotate(x: Tensor) -> Tensor:
    """Applies the Hadamard rotation to `[..., features]`. Applying it again undoes it."""
    matrix = hadamard(x.shape[-1], x.device)
    return (x.reshape(-1, len(matrix)) @ matrix.to(x.dtype)).view(x.shape)


@dataclass(frozen=True)
class Packed:
    """A quantised weight, which is `values * scales + up @ down` once rotated. Experts add a leading axis."""

    values: Tensor
    """`[outputs, inputs]`. int4 packs two levels in a byte, each plus 8, with the first in the low half."""
    scales: Tensor
    """`[outputs, groups]`"""
    input_scale: Tensor | None = None
    """For fp8, the scalar by which the inputs are divided before they are quantised too, if they are."""
    down: Tensor | None = None
    """`[rank, inputs]`. With `up`, `[outputs, rank]`, it is a low-rank correction of the rounding error."""
    up: Tensor | None = None
    is_rotated: bool = True
    """False for a weight that another tool quantised. Its inputs are then not rotated either."""

    @classmethod
    def of(cls, precision: str, levels: Tensor, scales: Tensor) -> "Packed":
        if precision != "int4":
            return cls(levels.to(STORAGE_DTYPES[precision]).contiguous(), scales.contiguous())
        return cls(pack_nibbles((levels + 8).to(torch.uint8)), scales.half().contiguous())

    @classmethod
    def stacked(cls, experts: Sequence["Packed"]) -> "Packed":
        peaks = [each.input_scale for each in experts if each.input_scale is not None]
        return cls(
            torch.stack([each.values for each in experts]),
            torch.stack([each.scales for each in experts]),
            torch.stack(peaks).amax(dim=0) if peaks else None,
        )

    @property
    def precision(self) -> str:
        return next(name for name, dtype in STORAGE_DTYPES.items() if dtype == self.values.dtype)

    @property
    def group_size(self) -> int:
        """For int4, the most inputs that share a scale. A larger group's is stored once for each `GROUP`."""
        for size in GROUP_SIZES[:0:-1]:
            if self.scales.shape[-1] % (size // GROUP) == 0:
                runs: Tensor = self.scales.unflatten(-1, (-1, size // GROUP))
                if (runs == runs[..., :1]).all():
                    return size
        return GROUP

    def hadamard_block(self, inputs: int) -> int:
        """Returns how many inputs are rotated together."""
        return math.gcd(inputs, MAX_HADAMARD_BLOCK) if self.is_rotated else 1

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if isinstance(tensor, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        changed: dict[str, Any] = {name: function(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **changed)

    def __getitem__(self, index: int | slice | Tensor) -> "Packed":
        """Selects one expert of a stack, or some outputs of a matrix."""
        up = None if self.up is None else self.up[index]
        return replace(self, values=self.values[index], scales=self.scales[index], up=up)

    def levels(self) -> Tensor:
        """Returns the signed levels with one in each element, `[outputs, inputs]`."""
        if self.precision != "int4":
            return self.values
        return torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2).to(torch.int8) - 8

    def dequantised(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the dequantised weight, `[outputs, inputs]`, which is still rotated."""
        groups: Tensor = self.levels().to(dtype).unflatten(-1, (self.scales.shape[-1], -1))
        weight = groups.mul_(self.scales.to(dtype)[..., None]).flatten(-2)
        if self.up is not None and self.down is not None:
            weight += self.up.to(dtype) @ self.down.to(dtype)
        return weight

    def operand(self, x: Tensor) -> Tensor:
        """Rotates `[tokens, inputs]` for a matmul with `dequantised`, and for fp8 rounds them too."""
        if self.input_scale is None:
            return hadamard_rotate(x) if self.is_rotated else x
        levels = to_levels(hadamard_rotate(x).float().div(self.input_scale), "fp8")
        return levels.mul_(self.input_scale).to(x.dtype)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Packs 4-bit values `[..., n]` into bytes `[..., n / 2]`."""
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def to_levels(x: Tensor, precision: str) -> Tensor:
    limit = MAX_LEVEL[precision]
    clamped = x.clamp(-limit - 1 if precision == "int4" else -limit, limit)
    return clamped.to(STORAGE_DTYPES["fp8"]).to(x.dtype) if precision == "fp8" else clamped.round_()


def scales_for(groups: Tensor, precision: str, importance: Tensor | float = 1.0) -> Tensor:
    """Returns scales `[..., 1]` for `[..., group]`. int4 clips the largest weights if that lowers the error."""
    peak = groups.abs().amax(dim=-1, keepdim=True)
    if precision != "int4":
        return peak.clamp(min=1e-12) / MAX_LEVEL[precision]
    tried = torch.stack([(peak / n).clamp(1e-7, 6e4).half().float() for n in _INT4_PEAK_LEVELS])
    errors = [
        ((to_levels(groups / scale, "int4") * scale - groups).square_() * importance).sum(-1)
        for scale in tried
    ]
    return tried.gather(0, torch.stack(errors).argmin(dim=0)[None, ..., None])[0]


def round_to_nearest(weight: Tensor, precision: str) -> Packed:
    """Rounds `[outputs, inputs]` to nearest, uncalibrated. That suits int8, but ruins a small model in int4."""
    if weight.dim() == 3:  # Experts are quantised one at a time, to keep the fp32 copy small.
        return Packed.stacked([round_to_nearest(expert, precision) for expert in weight])
    size = GROUP if precision == "int4" else weight.shape[1]
    groups = hadamard_rotate(weight.float()).unflatten(1, (-1, size))
    scales = scales_for(groups, precision)
    levels = to_levels(groups.div_(scales), precision).flatten(1)
    return Packed.of(precision, levels, scales[..., 0])


def is_matmul(name: str, shape: Sequence[int]) -> bool:
    """Whether a weight is a quantisable matmul. Routers are not: rounding would send rows to other experts."""
    return len(shape) > 1 and not name.endswith(("embed.weight", "router.weight", "scalar.weight"))


def can_quantise(precision: str, name: str, shape: Sequence[int]) -> bool:
    """Whether a weight may be stored in `precision`. The embedding, head and drafters never go below int8."""
    if precision == "int8":
        return is_matmul(name, shape) or name == "embed.weight"
    is_inner = is_matmul(name, shape) and not name.startswith(("head.", "denoiser.", "drafter."))
    return is_inner and shape[-1] % GROUP == 0


def packed_bytes(precision: str, shape: Sequence[int]) -> int:
    count = math.prod(shape)
    if precision == "int4":
        return count // 2 + 2 * count // GROUP
    return 2 * count if precision == "bf16" else count + 4 * count // shape[-1]
