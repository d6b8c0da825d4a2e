"""Drafts with the model's own denoising pass, for a model that also decodes causally."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import mul

import torch

from mercury_engines.backends.base import Backend
from mercury_engines.denoise.method import context_span
from mercury_engines.denoise.sampler import Rule, draw
from mercury_engines.hooks import Decision
from mercury_engines.runtime.sequence import SequenceState


class SelfDrafter:
    full_passes = 1
    settings: Sequence[str] = ("block_size",)

    def __init__(self, backend: Backend, block_size: int, mask_id: int) -> None:
        self._backend = backend
        self._mask_id = mask_id
        self.block_size = block_size - 1  # The newest token takes the block's first slot.

    def draft(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[list[int]]:
        blocks: list[list[int]] = [[] for _ in sequences]
        wanted = [row for row in zip(sequences, decisions, blocks, strict=True) if row[1].width]
        if not wanted:
            return blocks
        spans = [
            context_span(s, s.num_cached, s.uncached + [self._mask_id] * d.width)
            for s, d, _ in wanted
        ]
        hidden = self._backend.forward(spans).hidden.split([len(span.tokens) for span in spans])
        for (sequence, decision, block), rows in zip(wanted, hidden, strict=True):
            logits = self._backend.head(rows[1:])
            logits[:, sequence.undraftable] = -torch.inf
            rules = [
                Rule.at(sequence.sampling, sequence.seed, len(sequence.tokens) + i)
                for i in range(decision.width)
            ]
            drawn = draw(logits, rules, banned=self._mask_id)
            survivals = accumulate(drawn.confidence.tolist(), mul)
            block += drawn.columns[
                : len(list(takewhile(decision.min_confidence.__le__, survivals)))
            ]
        return blocks
