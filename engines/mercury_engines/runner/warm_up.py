"""Compiles kernels and captures CUDA graphs at load time, so that no request has to wait for them."""

import torch

from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.cuda.graph_runner import RUNS_BEFORE_CAPTURE
from mercury_engines.backends.cuda.packing import MAX_CAPTURED_ROWS, padded_rows
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS
from mercury_engines.options import PLUGIN
from mercury_engines.progress import Progress
from mercury_engines.sample.draw import GREEDY, RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.table import sample_states

_NUCLEUS = RowSampling(temperature=1, top_p=0.9, top_k=0, key=0)


@torch.inference_mode()
def warm_up(backend: Backend, choice: BackendChoice, max_tokens: int, progress: Progress) -> None:
    """Captures the largest graph first, so that the smaller ones fit in its buffers and scratch memory.

    Only with our kernels does a graph depend on nothing but its size, so other back ends are left alone.
    """
    if choice.kernels not in ("triton", PLUGIN) or choice.gpus[0].device.type != "cuda":
        return
    tokens = range(1, min(max_tokens, MAX_CAPTURED_ROWS) + 1)
    sizes = sorted(set(map(padded_rows, tokens)), reverse=True)
    for done, size in enumerate(sizes, 1):
        for _ in range(RUNS_BEFORE_CAPTURE):
            hidden = backend.forward([Span.causal([0] * size, [], 0)]).hidden
        if size <= DEVICE_LOGIT_ROWS:
            # These compile the kernels. The largest is captured too, to make room in the graphs' memory.
            runs = RUNS_BEFORE_CAPTURE if size == DEVICE_LOGIT_ROWS else 1
            for rule in (GREEDY, *[_NUCLEUS] * runs):
                inputs = SamplerInput([rule] * size, logprobs=1)
                sample_states(backend, backend.head, hidden, inputs)
        progress("Capturing CUDA graphs", done, len(sizes))
