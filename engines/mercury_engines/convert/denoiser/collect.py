"""Has the base model answer prompts, and records its hidden states, logits and KV cache as examples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from mercury_engines.backends.kv_cache import KVCache, gather_pages
from mercury_engines.convert.denoiser.examples import Example
from mercury_engines.drafters.composite import CompositeDrafter
from mercury_engines.engine import Engine
from mercury_engines.methods.method import StepResult
from mercury_engines.methods.speculative import SpeculativeDecoding
from mercury_engines.runner.work import StepWork
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sampling import Sampling
from mercury_engines.state.request import EngineRequest

_TOP_TOKENS = 8
_MAX_IN_FLIGHT = 128


class _Recorder(SpeculativeDecoding):
    """Autoregressive decoding that records its activations, so that no second forward pass is needed."""

    def __init__(self, kv_cache: KVCache, cache_layers: Sequence[int]) -> None:
        super().__init__(CompositeDrafter([]))
        self._planes = [plane for layer in cache_layers for plane in kv_cache.layers[layer]]
        self._rows: defaultdict[str, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)
        self._examples: list[Example] = []

    def take_examples(self) -> list[Example]:
        finished, self._examples = self._examples, []
        return finished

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
                self._examples.append(Example(tokens, kv, *recorded))
        return advance


def collect(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    cache_layers: Sequence[int],
    answer_tokens: int,
) -> Iterator[tuple[int, list[Example]]]:
    """Answers `prompts` greedily. After each step, yields the tokens so far and the examples just finished.

    An answer that has ended counts as `answer_tokens` tokens, however short it was.
    """
    own, greedy = engine.loop, Sampling(max_new_tokens=answer_tokens, temperature=0)
    recorder, scheduler = _Recorder(own.backend.kv_cache, cache_layers), own.scheduler
    loop = StepLoop(own.backend, recorder, own.limits, scheduler.allocator, scheduler.config, "")
    waiting, written, ended = enumerate(prompts), dict[str, int](), 0
    try:
        while ended < len(prompts):
            for index, prompt in islice(waiting, _MAX_IN_FLIGHT - len(written)):
                written[loop.add(EngineRequest(str(index), prompt, greedy)).request.id] = 0
            for output in loop.step():
                if output.error:
                    raise output.error
                written[output.request_id] += len(output.tokens)
                if output.finish_reason:
                    ended += 1
                    del written[output.request_id]
            yield ended * answer_tokens + sum(written.values()), recorder.take_examples()
    finally:
        for request_id in written:
            loop.abort(request_id)
