"""Has the base model answer prompts, and records its hidden states, logits and KV cache as examples."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from mercury_engines.backends.kv_cache import KVCache, gather_pages
from mercury_engines.convert.examples import Example
from mercury_engines.denoise.method import StepResult, StepWork
from mercury_engines.denoise.sampler_output import SamplerOutput
from mercury_engines.denoise.speculative import SpeculativeDecoding
from mercury_engines.engine import Engine
from mercury_engines.sampling import Sampling

_TOP_TOKENS = 8


class _Recorder(SpeculativeDecoding):
    """Autoregressive decoding that records its activations, so that no second forward pass is needed."""

    def __init__(self, kv_cache: KVCache, cache_layers: Sequence[int]) -> None:
        super().__init__(drafter=None)
        self._planes = [plane for layer in cache_layers for plane in kv_cache.layers[layer]]
        self._rows: defaultdict[str, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)
        self.examples: list[Example] = []

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        (row,) = sampled.logits(0, 1)
        advance = super().update(work, hidden, sampled)
        sequence, (token,) = work.sequence, advance.tokens
        top = row.topk(min(_TOP_TOKENS, row.shape[1]))
        self._rows[sequence.request.id].append((hidden.bfloat16(), top.indices.int(), top.values))
        if sequence.ends_with(token, len(sequence.tokens)):
            rows = self._rows.pop(sequence.request.id)
            if len(rows) > 1:  # One token leaves nothing to draft.
                pages, cached = torch.tensor(sequence.pages), len(sequence.tokens) - 1
                planes = [gather_pages(plane, pages)[:cached].cpu() for plane in self._planes]
                kv = torch.stack(planes, dim=1).unflatten(1, (-1, 2)).bfloat16()
                recorded = (torch.cat(column) for column in zip(*rows, strict=True))
                tokens = torch.tensor([*sequence.tokens, token])
                self.examples.append(Example(tokens, kv, *recorded))
        return advance


def collect(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    cache_layers: Sequence[int],
    answer_tokens: int,
) -> list[Example]:
    """Returns the greedy answers to `prompts` as examples, in the order in which they finish."""
    recorder = _Recorder(engine.loop.backend.kv_cache, cache_layers)
    engine.loop.method, original = recorder, engine.loop.method
    try:
        engine.generate(prompts, Sampling(max_new_tokens=answer_tokens, temperature=0))
    finally:
        engine.loop.method = original
    return recorder.examples
