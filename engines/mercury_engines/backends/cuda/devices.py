"""The GPUs that this process can see."""

from dataclasses import dataclass

import torch

AMPERE = 80
"""The first compute capability with bf16, and the first that the compiled kernels are for."""


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    capability: int
    """90 for compute capability 9.0."""
    processors: int

    @property
    def target(self) -> str:
        return f"sm{self.capability}"

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]


def visible_gpus() -> list[Gpu]:
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        Gpu(torch.device("cuda", index), p.name, 10 * p.major + p.minor, p.multi_processor_count)
        for index, p in enumerate(found)
    ]
