"""The GPUs that this process can see."""

from dataclasses import dataclass

import torch

from mercury_engines.errors import MercuryError

AMPERE = 80
"""The first compute capability with bf16, and the first that the compiled kernels are for."""
FIRST_WITH_FP8 = 89
_ADVICE = (
    "A CUDA 13 build of torch needs NVIDIA driver 580 or later. "
    "To use the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string"
)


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

    def responds(self) -> bool:
        """After an illegal access or a failed device assert, CUDA fails every call of the process."""
        try:
            torch.cuda.current_stream(self.device).synchronize()
        except RuntimeError:
            return False
        return True


def visible_gpus() -> list[Gpu]:
    try:  # Counting works with any driver, but reading a GPU's properties starts CUDA.
        found = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    except RuntimeError as error:
        raise MercuryError(
            f"there is a GPU, but CUDA does not start: {error}. {_ADVICE}"
        ) from error
    return [
        Gpu(torch.device("cuda", index), p.name, 10 * p.major + p.minor, p.multi_processor_count)
        for index, p in enumerate(found)
    ]
