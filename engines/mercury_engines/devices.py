"""The GPUs that this process can see."""

from dataclasses import dataclass

import torch

from mercury_engines.errors import MercuryError

AMPERE = 80
"""The first compute capability that has bf16, and the oldest that the compiled kernels support."""
FIRST_WITH_FP8 = 89
_ADVICE = (
    "A CUDA 13 build of torch needs NVIDIA driver 580 or later. "
    "To use the CPU instead, set device to cpu"
)


@dataclass(frozen=True)
class Gpu:
    """One CUDA device, and the properties by which back ends and kernels are chosen."""

    device: torch.device
    name: str
    capability: int
    """The compute capability times ten, such as 90 for 9.0."""
    processors: int
    total_bytes: int | None = None

    @property
    def target(self) -> str:
        return f"sm{self.capability}"

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def responds(self) -> bool:
        """Whether CUDA still works. After an illegal access or a device assert, every later call fails."""
        try:
            torch.cuda.current_stream(self.device).synchronize()
        except RuntimeError:
            return False
        return True


def visible_gpus() -> list[Gpu]:
    try:  # Counting works with any driver, but reading a GPU's properties starts CUDA.
        found = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    except RuntimeError as error:
        message = f"there is a GPU, but CUDA does not start: {error}. {_ADVICE}"
        raise MercuryError(message) from error
    return [
        Gpu(
            torch.device("cuda", index),
            p.name,
            10 * p.major + p.minor,
            p.multi_processor_count,
            p.total_memory,
        )
        for index, p in enumerate(found)
    ]
