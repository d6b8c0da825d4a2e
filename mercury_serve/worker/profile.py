"""Times a back end when a replica starts, which also warms it up."""

import time
from itertools import accumulate

import torch

from mercury_engines.backends.base import Backend, Span
from mercury_serve.control.cost import CostModel

_WIDTHS = (1, 4, 16, 48)
_KEYS = 512
_REPEATS = 4


@torch.inference_mode()
def measure_cost(backend: Backend) -> CostModel:
    """Nothing is committed, so the pool stays as it was."""
    pages = [0] * (_KEYS // backend.pool.page_size)
    cases = [Span.causal([0] * width, pages, 0) for width in _WIDTHS] + [
        Span.causal([0], pages, _KEYS)
    ]

    def seconds(span: Span) -> float:
        started = time.perf_counter()
        backend.head(backend.forward([span]).hidden)[
            0, 0
        ].item()  # Reading a value waits for a GPU.
        return time.perf_counter() - started

    # In turns, keeping each case's best time: other processes start up beside this one.
    rounds = [[seconds(span) for span in cases] for _ in range(_REPEATS)]
    *bare, with_keys = (min(times) for times in zip(*rounds, strict=True))
    return CostModel(_WIDTHS, tuple(accumulate(bare, max)), max(0.0, with_keys - bare[0]) / _KEYS)
