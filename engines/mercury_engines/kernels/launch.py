"""What the kernels of one back end share: facts about its GPU, and how they follow one another."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_HOPPER = 90
_COUNTERS = 4096  # Work is split only while it has fewer tiles than a few for each processor.


@dataclass(frozen=True)
class Target:
    processors: int
    capability: int
    counters: Tensor
    """Zeros, on which the programs that share a tile count their arrivals. One stream at a time."""

    @classmethod
    def of(cls, device: torch.device, processors: int, capability: int) -> "Target":
        return cls(processors, capability, torch.zeros(_COUNTERS, dtype=torch.int32, device=device))

    @property
    def is_compiled(self) -> bool:
        """False in Triton's interpreter, which runs no inline assembly."""
        return not self.counters.is_cpu

    @property
    def overlaps(self) -> bool:
        """Whether it has programmatic dependent launch (PDL)."""
        return self.is_compiled and self.capability >= _HOPPER

    @property
    def options(self) -> dict[str, bool]:
        """For the launch of a kernel that calls `await_inputs`."""
        return {"PDL": self.overlaps, "launch_pdl": self.overlaps}


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """With PDL a kernel starts while the last one runs. Until this call it may write nothing,
    and read only what the pass does not write.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def arrives_last(counter, programs):
    """True in just one of `programs`, which then sees what all of them have stored."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    if is_last:
        tl.store(counter, 0)
    return is_last
