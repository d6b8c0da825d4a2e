"""Runs a back end's forward passes directly, for the tests of the native kernels."""

import torch

from mercury_engines import Engine
from mercury_engines.backends.base import Span


def backend_of(folder, backend="native", **options):
    options = {"precision": "int8", "threads": 3} | options
    return Engine.load(folder, backend=backend, **options).loop.backend


def relative_error(found, expected, over_rows=torch.max):
    return float(over_rows((found - expected).norm(dim=1) / expected.norm(dim=1)))


def prefill(backend, tokens, sizes, pages):
    """Prefills `tokens` in chunks of these sizes, and returns the hidden states, `[tokens, hidden]`."""
    hidden, done = [], 0
    for size in sizes:
        rows, kv = backend.forward([Span.causal(tokens[done : done + size], pages, done)])
        backend.kv_cache.commit(
            kv, [pages[at // 16] * 16 + at % 16 for at in range(done, done + size)]
        )
        hidden.append(rows)
        done += size
    return torch.cat(hidden)
