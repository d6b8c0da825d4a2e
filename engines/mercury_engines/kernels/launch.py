"""What the kernels share: facts about the GPU, and the synchronisation between launches and programs."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_HOPPER = 90
_COUNTERS = 4096  # This is enough: work is split only while it has at most a few tiles per SM.


@dataclass(frozen=True)
class Target:
    """The GPU that one back end launches its kernels on."""

    processors: int  # The number of streaming multiprocessors (SMs).
    capability: int
    counters: Tensor
    """`[_COUNTERS]` zeros, where programs that share a tile count their arrivals. Use one stream at a time."""

    @classmethod
    def of(cls, device: torch.device, processors: int, capability: int) -> "Target":
        return cls(processors, capability, torch.zeros(_COUNTERS, dtype=torch.int32, device=device))

    @property
    def is_compiled(self) -> bool:
        """False in Triton's interpreter, which runs no inline assembly."""
        return not self.counters.is_cpu

    @property
    def has_pdl(self) -> bool:
        """Whether the GPU has programmatic dependent launch (PDL), which lets consecutive kernels overlap."""
        return self.is_compiled and self.capability >= _HOPPER

    @property
    def options(self) -> dict[str, bool]:
        """The launch options for a kernel that calls `await_inputs`."""
        return {"PDL": self.has_pdl, "launch_pdl": self.has_pdl}


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Waits for the previous kernel, which under PDL may still be running.

    Before this call, a kernel may write nothing, and may read only what the forward pass does not write.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def arrives_last(counter, programs):
    """Returns true in only the last of `programs` to arrive, which then sees what all of them have stored."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    if is_last:
        tl.store(counter, 0)
    return is_last
