"""Random weights, for load tests and benchmarks. Their answers mean nothing."""

import zlib

import torch
from torch import Tensor


def random_weight(name: str, shape: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """The same on every replica, and sized so that activations stay near 1 at any depth."""
    if name.endswith(".bias"):
        return torch.zeros(shape)
    if len(shape) == 1 or shape[-1] == 1:
        return torch.ones(shape)
    bound = (3 / shape[-1]) ** 0.5
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(
        -bound, bound, generator=generator
    )
