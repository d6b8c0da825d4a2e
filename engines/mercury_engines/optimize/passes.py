"""Forward passes in fp32 over whole samples, with no KV cache and one weight in memory at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mercury_engines.backends.layout import conditioning_of, lay_out
from mercury_engines.backends.self_check import StreamedWeights
from mercury_engines.backends.torch.ops import Attend, TorchOps, attention, rotate
from mercury_engines.models.decoder import decode
from mercury_engines.models.model import Model
from mercury_engines.optimize.samples import Sample

_BATCH_TOKENS = 1024

MakeOps = Callable[[Mapping[str, Tensor], float, Attend], TorchOps]


def run(
    model: Model, samples: Sequence[Sample], device: torch.device, make_ops: MakeOps = TorchOps
) -> tuple[TorchOps, Tensor]:
    """Returns the `Ops` that were used, and the hidden states of the scored rows, `[rows, hidden]`.

    Each matmul is called once, with the tokens of all the samples.
    """
    config, spans = model.config, [sample.span for sample in samples]
    kinds, lengths = config.attention_kinds, [len(span.tokens) for span in spans]
    layouts = [lay_out([span], 1, kinds).views for span in spans]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        shape, parts = config.attention[layer], []
        for views, *own in zip(layouts, *(x.split(lengths) for x in (q, k, v)), strict=True):
            view = views[kinds.index(shape)]
            cos, sin, mask = map(torch.from_numpy, (view.cos, view.sin, view.mask[..., 1:]))
            queries, keys = (rotate(x, cos, sin, shape.head_size)[None] for x in own[:2])
            if view.query_gain is not None:
                queries = queries * torch.from_numpy(view.query_gain).to(queries)
            parts.append(attention(queries, keys, own[2][None], mask, shape)[0])
        return torch.cat(parts)

    ops = make_ops(StreamedWeights(model, device), config.norm_eps, attend)
    tokens = torch.tensor([token for span in spans for token in span.tokens])
    conditioning = conditioning_of(spans, config.hidden_size) if config.family.gemma else None
    starts = accumulate(lengths[:-1], initial=0)
    rows = [at + row for sample, at in zip(samples, starts, strict=True) for row in sample.rows]
    return ops, decode(ops, config, tokens, conditioning)[rows]


def in_batches(samples: Sequence[Sample]) -> Iterator[Sequence[Sample]]:
    start = tokens = 0
    for end, sample in enumerate(samples, 1):
        tokens += len(sample.span.tokens)
        if tokens >= _BATCH_TOKENS or end == len(samples):
            yield samples[start:end]
            start, tokens = end, 0
