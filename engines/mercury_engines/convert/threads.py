"""Shares the cores between torch, which trains, and the back end that writes and measures answers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from mercury_engines.engine import Engine
from mercury_engines.machine import usable_cores


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Torch's own count follows OMP_NUM_THREADS and the caller, but not a container's quota."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or min(before, usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def threads_beside(engine: Engine) -> AbstractContextManager[None]:
    """Torch's idle threads would spin on the cores that another back end needs."""
    return torch_threads(torch.get_num_threads() if engine.backend == "torch" else 1)
