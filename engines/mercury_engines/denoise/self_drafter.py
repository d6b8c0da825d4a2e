"""Self-speculative drafting, for a diffusion model that can also decode autoregressively."""

from collections.abc import Sequence
from itertools import accumulate, islice, takewhile
from operator import mul

import torch
from torch import Tensor

from mercury_engines.backends.base import Backend
from mercury_engines.denoise.method import context_span
from mercury_engines.denoise.sampler import RowSampling
from mercury_engines.denoise.sampler_output import SampledRow, SamplerInput, reduce
from mercury_engines.denoise.speculative import Drafter
from mercury_engines.hooks import Decision
from mercury_engines.state.sequence import SequenceState
from mercury_engines.tensors import to_device_of


class SelfDrafter(Drafter):
    """Drafts a block with one denoising pass of the model itself, over masks after the newest token."""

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
        tables = [self._reduce(s, rows[1:]) for (s, _, _), rows in zip(wanted, hidden, strict=True)]
        samples = map(SampledRow._make, torch.cat(tables).tolist())
        for _, decision, block in wanted:
            own = list(islice(samples, decision.width))
            survivals = accumulate((sample.confidence for sample in own), mul)
            worthwhile = takewhile(decision.min_confidence.__le__, survivals)
            block += (int(sample.token) for sample, _ in zip(own, worthwhile, strict=False))
        return blocks

    def _reduce(self, sequence: SequenceState, hidden: Tensor) -> Tensor:
        logits = self._backend.head(hidden)
        logits.index_fill_(1, to_device_of(logits, sequence.undraftable), -torch.inf)
        positions = range(len(sequence.tokens), len(sequence.tokens) + len(hidden))
        rules = [
            RowSampling.at(sequence.sampling, sequence.seed, position) for position in positions
        ]
        return reduce(logits, SamplerInput(rules, self._mask_id, measures=["confidence"]))
