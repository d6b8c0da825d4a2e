"""Builds training batches: the blocks that the denoiser would see while drafting the recorded answers."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury_engines.backends.layout import rotation
from mercury_engines.backends.torch.ops import attention, rotate
from mercury_engines.convert.denoiser.examples import Example
from mercury_engines.drafters.denoiser import slot_inputs
from mercury_engines.models.config import DecoderConfig
from mercury_engines.models.denoiser import Block, DenoiserConfig
from mercury_engines.state.ngrams import NgramIndex

AnchoredExamples = Sequence[tuple[Example, Sequence[int]]]
"""Examples, each with its anchors: the ascending indices of the answer tokens after which to draft."""

_LATER_SLOT_WEIGHT = 0.75  # A draft token is useful only if all those before it are accepted.


class _Part(NamedTuple):
    """One example's share of a batch, with a row per slot. The fields that `Batch` has are described there."""

    block: Block[Tensor]
    positions: Tensor  # [slots]
    kv: Tensor  # [cached, layers, 2, kv_width]
    mask: Tensor  # [slots, cached + slots]
    guides: Tensor
    weights: Tensor
    top_ids: Tensor
    top_logits: Tensor


@dataclass
class Batch:
    """The denoiser's inputs and targets for one training step."""

    block: Block[Tensor]
    scored: Tensor  # [scored]: the rows of `block` that are masked and have a target.
    guides: Tensor  # [scored, 3]: the previous token, the n-gram hint and its match length.
    weights: Tensor  # [scored]: each row's weight in the loss.
    top_ids: Tensor  # [scored, top]: the base model's likeliest tokens.
    top_logits: Tensor  # [scored, top]
    attend: "BlockAttention"


class BlockAttention:
    """Attention in which an example's blocks share its KV cache, and each sees itself and earlier tokens."""

    def __init__(self, parts: Sequence[_Part], base: DecoderConfig, config: DenoiserConfig) -> None:
        self._parts = parts
        self._shape = base.attention[0]
        self._cache_layers = config.cache_layers
        positions = np.concatenate([part.positions.numpy() for part in parts])
        self._angles = [torch.from_numpy(table) for table in rotation(positions, self._shape.rope)]

    def __call__(self, cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`q` and the result are `[slots, heads * head_size]`. `k` and `v` are `[slots, kv_width]`."""
        sizes = [len(part.positions) for part in self._parts]
        cos, sin = self._angles
        q, k = (rotate(x, cos, sin, self._shape.head_size) for x in (q, k))
        rows = (x.split(sizes) for x in (q, k, v))
        outputs = []
        for part, own_q, own_k, own_v in zip(self._parts, *rows, strict=True):
            cached = part.kv[:, self._cache_layers.index(cache_layer)].to(q)
            keys, values = torch.cat([cached[:, 0], own_k]), torch.cat([cached[:, 1], own_v])
            attended = attention(own_q[None], keys[None], values[None], part.mask, self._shape)
            outputs.append(attended[0])
        return torch.cat(outputs)


def make_batch(
    anchored: AnchoredExamples,
    base: DecoderConfig,
    config: DenoiserConfig,
    reveal_share: float,
    rng: random.Random,
    device: torch.device,
) -> Batch:
    """Builds one block for each anchor. About `reveal_share` of the blocks start partly revealed."""
    parts = [_part(example, anchors, config, reveal_share, rng) for example, anchors in anchored]

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(tensors)).to(device)

    weights = joined([part.weights for part in parts])
    scored = weights.nonzero()[:, 0]
    return Batch(
        Block(*(joined(column) for column in zip(*(part.block for part in parts), strict=True))),
        scored,
        joined([part.guides for part in parts])[scored],
        weights[scored],
        joined([part.top_ids for part in parts])[scored].long(),
        joined([part.top_logits for part in parts])[scored],
        BlockAttention(parts, base, config),
    )


def _part(
    example: Example,
    anchors: Sequence[int],
    config: DenoiserConfig,
    reveal_share: float,
    rng: random.Random,
) -> _Part:
    size, tokens, ngrams = config.block_size, example.tokens.tolist(), NgramIndex()
    ids, guides, weights = [], [], []
    for anchor in anchors:
        position = example.prompt_length + anchor
        chosen, future = tokens[position], tokens[position + 1 : position + 1 + size]
        ngrams.extend(tokens[ngrams.length : position + 1])
        is_partly_revealed = len(future) > 1 and rng.random() < reveal_share
        revealed = rng.randrange(1, len(future)) if is_partly_revealed else 0
        for slot, (token, state) in enumerate(slot_inputs(ngrams, chosen, future[:revealed], size)):
            ids.append((chosen, token, state, slot))
            guides.append(([chosen, *future[:slot]][-1], *ngrams.hint(future[:slot])))
            is_scored = revealed <= slot < len(future)
            weights.append(_LATER_SLOT_WEIGHT ** (slot - revealed) if is_scored else 0.0)

    rows = torch.tensor(anchors).repeat_interleave(size)
    slots = torch.arange(size).repeat(len(anchors))
    cached = example.prompt_length + rows
    first = max(0, int(cached[0]) - config.window)
    keys = torch.arange(first, int(cached[-1]))
    sees_cached = (keys < cached[:, None]) & (keys >= cached[:, None] - config.window)
    targets = (rows + 1 + slots).clamp(max=len(example.hidden) - 1)
    return _Part(
        Block(example.hidden[rows].float(), *torch.tensor(ids).T),
        cached + slots,
        example.kv[first : int(cached[-1])],
        torch.cat([sees_cached, rows[:, None] == rows], dim=1),
        torch.tensor(guides),
        torch.tensor(weights),
        example.top_ids[targets],
        example.top_logits[targets],
    )
