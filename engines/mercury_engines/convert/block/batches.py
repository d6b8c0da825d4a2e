"""Lays out a group of examples for one forward pass: each answer as it is, and blocks of it with masks.

A block is laid out as `methods/sliding/method.py` does when it serves. It sees the clean answer to its left, so
the causal rows and every block are learnt in the same pass.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury_engines.backends.layout import query_gain, rotation
from mercury_engines.backends.torch.ops import attention, rotate
from mercury_engines.convert.block.examples import Demonstration, common_length
from mercury_engines.models.config import AttentionConfig

_MAX_PLAIN_SCORES = 2**20  # They are all kept for the backward pass.
_MASKS_PER_TOKEN = 1.25
_PARTLY_FILLED = (
    0.25  # The share of blocks in which tokens right of the first mask are already filled in.
)
_FILLED = 0.4  # The chance of that for each of their positions.


class Masking(NamedTuple):
    mask_token_id: int
    block_size: int


class _Row(NamedTuple):
    token: int
    position: int
    sees_clean: int
    """It attends to this many of its example's first rows."""
    sees_block: range = range(0)
    """It also attends to these, which are its own block's."""


@dataclass
class _Rows:
    """One example's rows after the shared prefix."""

    rows: list[_Row]
    scored: list[tuple[int, int, int]] = field(default_factory=list)
    """A row, the answer token that it predicts, and its distance from the first mask, or -1 if it is causal."""


class GroupBatch:
    """The rows of a group: the shared prefix, and then those of each example."""

    def __init__(
        self,
        examples: Sequence[Demonstration],
        masking: Masking | None,
        shape: AttentionConfig,
        rng: random.Random,
        device: torch.device,
    ) -> None:
        # Each prompt keeps its last token, which predicts its answer.
        self._shape, self._shared = shape, common_length(each.prompt[:-1] for each in examples)
        parts = [_rows_of(example, self._shared, masking, rng) for example in examples]
        rows = [row for part in parts for row in part.rows]
        prefix = examples[0].prompt[: self._shared]
        self.tokens = torch.tensor([*prefix, *(row.token for row in rows)], device=device)
        self.positions = positions = np.array(
            [*range(self._shared), *(row.position for row in rows)]
        )
        self._angles = [
            torch.from_numpy(table).to(device) for table in rotation(positions, shape.rope)
        ]
        self._gain = query_gain(positions, shape.rope)
        self.sizes = [self._shared, *(len(part.rows) for part in parts)]
        causal = torch.ones(self._shared, self._shared, dtype=torch.bool).tril()
        seen = (causal, *(_mask(part.rows, self._shared) for part in parts))
        self.masks = [
            torch.where(each, 0.0, -torch.inf).to(device, torch.bfloat16) for each in seen
        ]
        """What is added to the attention scores of the prefix, and of each example."""

        firsts, scored = np.cumsum(self.sizes), [torch.tensor(part.scored).T for part in parts]
        self.scored = torch.cat([own[0] + int(firsts[at]) for at, own in enumerate(scored)]).to(
            device
        )
        """`[scored]`: the rows that predict an answer token."""
        self.distances = torch.cat([own[2] for own in scored]).to(device)
        targets = [(example, own[1]) for example, own in zip(examples, scored, strict=True)]
        self.top_ids = torch.cat([each.top_ids[at] for each, at in targets]).to(device, torch.long)
        self.top_logprobs = torch.cat([each.top_logprobs[at].float() for each, at in targets]).to(
            device
        )

    def attend(self, cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        shape = self._shape
        q, k = (rotate(x, self._angles[0], self._angles[1], shape.head_size) for x in (q, k))
        if self._gain is not None:
            q = q * torch.from_numpy(self._gain).to(q)
        queries, keys, values = (x.split(self.sizes) for x in (q, k, v))
        outputs = (
            [_attention(queries[0], keys[0], values[0], self.masks[0], shape)]
            if self._shared
            else []
        )
        for at in range(1, len(self.sizes)):
            own_keys, own_values = (torch.cat([x[0], x[at]]) for x in (keys, values))
            outputs.append(_attention(queries[at], own_keys, own_values, self.masks[at], shape))
        return torch.cat(outputs)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, shape: AttentionConfig) -> Tensor:
    """Attends `[rows, width]`. In bf16 on a CPU, plain matmuls take a third of the fused kernel's time."""
    if not (q.is_cpu and q.dtype == torch.bfloat16 and mask.numel() <= _MAX_PLAIN_SCORES):
        return attention(q[None], k[None], v[None], mask.to(q.dtype), shape)[0]
    rows, heads = len(q), (shape.num_kv_heads, -1, shape.head_size)
    queries = (q * shape.scale).unflatten(1, heads).permute(1, 2, 0, 3).flatten(1, 2)
    keys, values = (x.view(len(x), shape.num_kv_heads, -1).transpose(0, 1) for x in (k, v))
    scores = (queries @ keys.mT).unflatten(1, (-1, rows)) + mask
    attended: Tensor = (scores.softmax(dim=-1).flatten(1, 2) @ values).unflatten(1, (-1, rows))
    return attended.permute(2, 0, 1, 3).flatten(1)


def _rows_of(
    example: Demonstration, shared: int, masking: Masking | None, rng: random.Random
) -> _Rows:
    clean, length = [*example.prompt[shared:], *example.answer[:-1]], len(example.answer)
    first = len(clean) - length
    part = _Rows([_Row(token, shared + at, at + 1) for at, token in enumerate(clean)])
    part.scored += [(first + index, index, -1) for index in range(length)]
    if masking and masking.block_size > 1:
        count = min(length - 1, round(_MASKS_PER_TOKEN * length / (masking.block_size - 1)))
        for start in rng.sample(range(length - 1), count):
            _add_block(
                part,
                example.answer[start:][: masking.block_size],
                start,
                first + start,
                masking,
                rng,
            )
    return part


def _add_block(
    part: _Rows, block: Sequence[int], start: int, anchor: int, masking: Masking, rng: random.Random
) -> None:
    """Adds the block that begins at the answer's token `start`, which the clean row `anchor` predicts."""
    chance = _FILLED if rng.random() < _PARTLY_FILLED else 0.0
    filled = [offset for offset in range(1, len(block)) if rng.random() < chance]
    # With nothing filled in, the anchor is the clean row itself. Otherwise a copy of it sees to the right.
    offsets = range(-1 if filled else 0, max([len(block) - 2, *filled]) + 1)
    before, first_row = part.rows[anchor], len(part.rows)
    for offset in offsets:
        token = block[offset] if offset in filled else masking.mask_token_id
        seen = range(first_row, first_row + max([offset, *filled]) + 1 - offsets.start)
        if offset + 1 < len(block) and offset + 1 not in filled:
            part.scored.append((len(part.rows), start + offset + 1, offset + 1))
        position, clean = before.position + 1 + offset, anchor + 1 + offsets.start
        part.rows.append(_Row(before.token if offset < 0 else token, position, clean, seen))


def _mask(rows: Sequence[_Row], shared: int) -> Tensor:
    """Returns `[rows, shared + rows]`: true where a row attends to a key."""
    bounds = [(row.sees_clean, row.sees_block.start, row.sees_block.stop) for row in rows]
    clean, start, stop = torch.tensor(bounds).T[..., None]
    keys = torch.arange(-shared, len(rows))
    return torch.logical_or(keys < clean, (start <= keys) & (keys < stop))
