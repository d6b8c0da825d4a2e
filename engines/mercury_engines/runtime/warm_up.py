"""Compiles kernels and captures CUDA graphs at load time, so that no request has to wait for them."""

import torch

from mercury_engines.backends.base import Backend, Span
from mercury_engines.backends.cuda.graph_runner import RUNS_BEFORE_CAPTURE
from mercury_engines.backends.cuda.packing import MAX_CAPTURED_ROWS, padded_rows
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS
from mercury_engines.denoise.sampler import GREEDY, RowSampling
from mercury_engines.denoise.sampler_output import SamplerInput, reduce
from mercury_engines.progress import Progress

_NUCLEUS = RowSampling(temperature=1, top_p=0.9, top_k=0, key=0)


@torch.inference_mode()
def warm_up(backend: Backend, max_tokens: int, progress: Progress) -> None:
    """Captures the largest graph first, so that the smaller ones fit in its buffers and scratch memory."""
    tokens = range(1, min(max_tokens, MAX_CAPTURED_ROWS) + 1)
    sizes = sorted(set(map(padded_rows, tokens)), reverse=True)
    for done, size in enumerate(sizes, 1):
        for _ in range(RUNS_BEFORE_CAPTURE):
            hidden = backend.forward([Span.causal([0] * size, [], 0)]).hidden
        if size <= DEVICE_LOGIT_ROWS:
            logits = backend.head(hidden)
            for rule in (GREEDY, _NUCLEUS):
                reduce(logits, SamplerInput([rule] * size, logprobs=1))
        progress("Capturing CUDA graphs", done, len(sizes))
