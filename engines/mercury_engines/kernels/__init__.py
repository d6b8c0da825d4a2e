"""The Triton kernels. Importing a submodule needs Triton, but importing this package does not."""

from functools import cache

import torch


@cache
def are_available(device: torch.device) -> bool:
    """Finds out by launching a kernel, since Triton also needs a C compiler and a recent GPU."""
    if device.type != "cuda":
        return False
    try:
        from mercury_engines.kernels.launch import Target
        from mercury_engines.kernels.rows import gate

        gate(torch.ones(1, 32, device=device), 16, False, Target.of(device, 1, 0))
    except Exception:
        return False
    return True
