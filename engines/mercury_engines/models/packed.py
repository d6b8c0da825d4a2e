"""A weight in 8 or 4 bits.

A few channels of a transformer's activations are far larger than the rest, so one scale per row
leaves the others almost no bits. Both operands of each product are therefore first multiplied by a
block Hadamard matrix. That spreads the outliers and, being orthogonal, leaves the product unchanged.
The matrix is its own inverse.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

GROUP = 32
"""int4 has a scale for this many inputs of each output. The others have one for each output."""
LEVELS = {"int8": 127.0, "fp8": 448.0, "int4": 7.0}
"""The largest value of each precision. int4 also has -8."""
STORED = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.uint8}
PARTS = ("scales", "input_scale", "down", "up")
LARGEST_BLOCK = 64
_INT4_REACHES = (6.5, 7.0, 7.25, 7.5, 7.75, 8.0, 8.5, 9.0)  # Of a group's largest weight, in steps.


@cache
def hadamard(features: int, device: torch.device | None = None) -> Tensor:
    """The matrix that mixes each block of `features`, `[block, block]`."""
    with torch.inference_mode(False):  # It is kept, and may later take part in a gradient.
        matrix = torch.ones(1, 1)
        while len(matrix) < math.gcd(features, LARGEST_BLOCK):
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        return (matrix / math.sqrt(len(matrix))).to(device)


def mixed(x: Tensor) -> Tensor:
    matrix = hadamard(x.shape[-1], x.device)
    return (x.reshape(-1, len(matrix)) @ matrix.to(x.dtype)).view(x.shape)


@dataclass(frozen=True)
class Packed:
    """The mixed weight is `values * scales + up @ down`. Experts are stacked in front."""

    values: Tensor
    """`[outputs, inputs]`. int4 has two in a byte, the first in the low half, each plus 8."""
    scales: Tensor
    """`[outputs, groups]`"""
    input_scale: Tensor | None = None
    """For fp8: what the mixed inputs are divided by before they too are rounded."""
    down: Tensor | None = None
    """`[rank, inputs]`"""
    up: Tensor | None = None

    @classmethod
    def of(cls, precision: str, levels: Tensor, scales: Tensor) -> "Packed":
        if precision != "int4":
            return cls(levels.to(STORED[precision]).contiguous(), scales.contiguous())
        return cls(paired((levels + 8).to(torch.uint8)), scales.half().contiguous())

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
        return next(name for name, dtype in STORED.items() if dtype == self.values.dtype)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed(**{name: change(tensor) for name, tensor in self.tensors.items()})

    def __getitem__(self, index: int | slice | Tensor) -> "Packed":
        """One expert, or some outputs."""
        up = None if self.up is None else self.up[index]
        return replace(self, values=self.values[index], scales=self.scales[index], up=up)

    def levels(self) -> Tensor:
        if self.precision != "int4":
            return self.values
        return torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2).to(torch.int8) - 8

    def widened(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The mixed weight."""
        groups: Tensor = self.levels().to(dtype).unflatten(-1, (self.scales.shape[-1], -1))
        weight = groups.mul_(self.scales.to(dtype)[..., None]).flatten(-2)
        if self.up is not None and self.down is not None:
            weight.addmm_(self.up.to(dtype), self.down.to(dtype))
        return weight

    def operand(self, x: Tensor) -> Tensor:
        """The inputs as `widened` takes them."""
        if self.input_scale is None:
            return mixed(x)
        levels = to_levels(mixed(x).float().div(self.input_scale), "fp8")
        return levels.mul_(self.input_scale).to(x.dtype)


def paired(nibbles: Tensor) -> Tensor:
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def to_levels(x: Tensor, precision: str) -> Tensor:
    most = LEVELS[precision]
    clamped = x.clamp(-most - (precision == "int4"), most)
    return clamped.to(STORED["fp8"]).to(x.dtype) if precision == "fp8" else clamped.round_()


def scales_for(groups: Tensor, precision: str, importance: Tensor | float = 1.0) -> Tensor:
    """One for each run of the last dimension. int4 clips the largest weights where that errs less."""
    peak = groups.abs().amax(dim=-1, keepdim=True)
    if precision != "int4":
        return peak.clamp(min=1e-12) / LEVELS[precision]
    tried = torch.stack([(peak / reach).clamp(1e-7, 6e4).half().float() for reach in _INT4_REACHES])
    errors = [
        ((to_levels(groups / scale, "int4") * scale - groups).square_() * importance).sum(-1)
        for scale in tried
    ]
    return tried.gather(0, torch.stack(errors).argmin(dim=0)[None, ..., None])[0]


def nearest(weight: Tensor, precision: str) -> Packed:
    """Rounding that needs no calibration data. It suits int8, and ruins a small model in int4."""
    if weight.dim() == 3:  # Stacked experts, one at a time to bound the fp32 copy.
        return Packed.stacked([nearest(expert, precision) for expert in weight])
    size = GROUP if precision == "int4" else weight.shape[1]
    groups = mixed(weight.float()).unflatten(1, (-1, size))
    scales = scales_for(groups, precision)
    return Packed.of(
        precision, to_levels(groups.div_(scales), precision).flatten(1), scales[..., 0]
    )


def is_matmul(name: str, shape: Sequence[int]) -> bool:
    """Routers are left out, since rounding would send rows to other experts."""
    return len(shape) > 1 and not name.endswith(("embed.weight", "router.weight", "scalar.weight"))


def can_hold(precision: str, name: str, shape: Sequence[int]) -> bool:
    """The embedding and the head are never below int8, and nor is a denoiser."""
    if precision == "int8":
        return is_matmul(name, shape) or name == "embed.weight"
    is_inner = is_matmul(name, shape) and not name.startswith(("head.", "denoiser."))
    return is_inner and shape[-1] % GROUP == 0


def packed_bytes(precision: str, shape: Sequence[int]) -> int:
    count = math.prod(shape)
    if precision == "int4":
        return count // 2 + 2 * count // GROUP
    return 2 * count if precision == "bf16" else count + 4 * count // shape[-1]
