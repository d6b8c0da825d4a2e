"""Triton kernels. Importing a submodule needs Triton; importing this does not."""

from functools import cache

import torch


@cache
def are_available(device: torch.device) -> bool:
    """Tried rather than assumed: Triton also needs a C compiler and a recent GPU."""
    if device.type != "cuda":
        return False
    try:
        from mercury_engines.kernels.rows import rms_norm

        rms_norm(torch.ones(1, 16, device=device), 16, None, 1e-6)
    except Exception:
        return False
    return True
