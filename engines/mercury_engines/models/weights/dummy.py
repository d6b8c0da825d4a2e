"""Random weights, for load tests and benchmarks. A model that uses them generates nonsense."""

import zlib

import torch
from torch import Tensor


def random_weight(name: str, shape: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """Returns a weight that is the same on every replica, scaled to keep activations near 1 at any depth."""
    if name.endswith(".bias"):
        return torch.zeros(shape)
    if len(shape) == 1 or shape[-1] == 1:
        return torch.ones(shape)
    bound = (3 / shape[-1]) ** 0.5
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
    return weight.uniform_(-bound, bound, generator=generator)
