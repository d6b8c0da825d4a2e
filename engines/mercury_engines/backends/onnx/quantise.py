"""int8 that needs no calibration data.

A few channels of a transformer's activations are far larger than the rest, so one scale per row
leaves the others almost no bits. Both operands of each product are therefore first multiplied by a
block Hadamard matrix. That spreads the outliers and, being orthogonal, leaves the product unchanged.
"""

import math

import torch
from torch import Tensor

LEVELS = 127
ZERO_POINT = 128
"""Both operands are unsigned: on AVX2 the signed kernel saturates its 16-bit partial sums."""
_LARGEST_BLOCK = 64


def hadamard(features: int) -> Tensor:
    """The orthogonal matrix that mixes each block of `features`, `[block, block]`."""
    matrix = torch.ones(1, 1)
    while len(matrix) < math.gcd(features, _LARGEST_BLOCK):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(len(matrix))


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`[outputs, inputs]` to rotated uint8 `[inputs, outputs]` and a scale per output."""
    if weight.dim() == 3:  # Stacked experts, one at a time to bound the fp32 copy.
        integers, scales = zip(*map(quantise, weight), strict=True)
        return torch.stack(integers), torch.stack(scales)
    mix = hadamard(weight.shape[1])
    rotated = (weight.float().reshape(-1, len(mix)) @ mix).view(weight.shape)
    scale = rotated.abs().amax(dim=1).clamp(min=1e-12) / LEVELS
    return rotated.div_(scale[:, None]).round_().add_(ZERO_POINT).to(torch.uint8).T, scale
