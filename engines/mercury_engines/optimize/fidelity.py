"""Measures how far a model's predictions are from a reference model's, on the same samples."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.backends.memory import CPU_LOGIT_ROWS
from mercury_engines.engine import Engine
from mercury_engines.models.decoder import head
from mercury_engines.models.model import Model
from mercury_engines.optimize import passes
from mercury_engines.optimize.samples import Sample, is_causal

_TOP = 64  # The KL divergence treats all tokens outside the top as a single outcome.
_PROMPT_CHUNK, _ANSWER_CHUNK = 256, 8


class Predictions(NamedTuple):
    """What a model predicts, with one row for each scored token."""

    loss: Tensor  # [rows]: the target's negative logprob.
    best: Tensor  # [rows]: this model's likeliest token.
    ids: Tensor  # [rows, top]: the reference's likeliest tokens.
    logprobs: Tensor  # [rows, top]: this model's logprobs of `ids`.


def predictions(
    logits: Iterable[Tensor], samples: Sequence[Sample], reference: Predictions | None = None
) -> Predictions:
    """Reduces `logits`, which come in chunks of `[rows, vocab]`, to what `compare` needs."""
    targets = torch.tensor([target for sample in samples for target in sample.targets])
    parts, end = [], 0
    for chunk in logits:
        rows, logprobs = slice(end, end := end + len(chunk)), chunk.cpu().log_softmax(dim=1)
        ids = reference.ids[rows] if reference else logprobs.topk(min(_TOP, chunk.shape[1])).indices
        loss = -logprobs.gather(1, targets[rows, None])[:, 0]
        parts.append((loss, logprobs.argmax(dim=1), ids, logprobs.gather(1, ids)))
    return Predictions(*map(torch.cat, zip(*parts, strict=True)))


@torch.inference_mode()
def exact_logits(model: Model, samples: Sequence[Sample], device: torch.device) -> Iterator[Tensor]:
    """Yields the scored rows' logits in fp32, in chunks of `[rows, vocab]`."""
    for batch in passes.in_batches(samples):
        ops, hidden = passes.run(model, batch, device)
        yield from (head(ops, model.config, rows) for rows in hidden.split(CPU_LOGIT_ROWS))


@torch.inference_mode()
def served_logits(engine: Engine, samples: Sequence[Sample]) -> Iterator[Tensor]:
    """Yields the engine's logits in chunks of `[rows, vocab]`, including any rounding by its KV cache."""
    backend, allocator = engine.loop.backend, engine.loop.scheduler.allocator
    size, can_share = allocator.page_size, is_causal(engine.method)
    for span, rows, _ in samples:
        pages = allocator.take_prefix(span.tokens, rows[0]) if can_share else []
        states, start, length = [], len(pages) * size, len(span.tokens)
        allocator.grow(pages, length)
        try:
            while start < length:
                # Keys are rounded only once cached, so with a quantised cache the answer goes in small chunks.
                reach = max(start + _ANSWER_CHUNK, rows[0]) if backend.kv_cache.scales else length
                end = span.visible_until[min(reach, start + _PROMPT_CHUNK, length) - 1]
                hidden, kv = backend.forward([_slice_span(span, start, end, pages)])
                slots = [pages[at // size] * size + at % size for at in range(start, end)]
                backend.kv_cache.commit(kv, slots)
                if can_share:
                    allocator.publish(pages, span.tokens, start, end)
                states.append(hidden[[row - start for row in rows if start <= row < end]])
                start = end
        finally:
            allocator.release(pages)
        yield from map(backend.head, torch.cat(states).split(CPU_LOGIT_ROWS))


def _slice_span(span: Span, start: int, end: int, pages: Sequence[int]) -> Span:
    added = span.added
    if added is not None:
        added = added[: max(0, end - max(start, len(span.tokens) - len(added)))]
    until = span.visible_until[start:end]
    return Span(span.tokens[start:end], range(start, end), until, pages, start, added)


def compare(reference: Predictions, own: Predictions, samples: Sequence[Sample]) -> dict[str, Any]:
    """Returns the report's quality figures. The 95% interval treats each answer as one independent draw."""
    counts = torch.tensor([len(sample.rows) for sample in samples])
    excess = (own.loss - reference.loss).double()
    mean = float(excess.mean())
    sums = torch.stack([part.sum() for part in excess.split(counts.tolist())])
    standard_error = float((sums - mean * counts).norm() / counts.sum())
    margin = 1.96 * standard_error * math.sqrt(len(samples) / max(1, len(samples) - 1))

    def with_rest(logprobs: Tensor) -> Tensor:
        rest = (1 - logprobs.exp().sum(dim=1, keepdim=True)).clamp(min=1e-7)
        return torch.cat([logprobs, rest.log()], dim=1)

    p, q = with_rest(reference.logprobs), with_rest(own.logprobs)
    interval = [round(math.exp(mean + m), 5) for m in (-margin, margin)]
    return {
        "perplexity_ratio": round(math.exp(mean), 5),
        "perplexity_ratio_interval": interval if len(samples) > 1 else None,
        "top_token_agreement": round(float((own.best == reference.best).float().mean()), 4),
        "kl_divergence": round(float((p.exp() * (p - q)).sum(dim=1).mean()), 5),
        "scored_tokens": len(excess),
    }
