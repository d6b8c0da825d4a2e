"""Self-speculative drafting, for a diffusion model that can also decode autoregressively."""

from collections.abc import Sequence
from itertools import accumulate, islice, takewhile
from operator import mul

import torch

from mercury_engines.backends.base import Backend
from mercury_engines.hooks import Decision
from mercury_engines.methods.method import context_span
from mercury_engines.methods.speculative import Drafter
from mercury_engines.sample.draw import RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.table import SampledRow, sample_states
from mercury_engines.state.sequence import SequenceState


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
        rules, excluded = list[RowSampling](), list[list[int]]()
        for (sequence, _, _), own in zip(wanted, hidden, strict=True):
            end = len(sequence.tokens)
            positions = range(end, end + len(own) - 1)
            rules += (RowSampling.at(sequence.sampling, sequence.seed, at) for at in positions)
            excluded += [sequence.undraftable] * len(positions)
        inputs = SamplerInput(rules, self._mask_id, measures=["confidence"], excluded=excluded)
        states = torch.cat([own[1:] for own in hidden])
        table = sample_states(self._backend, self._backend.head, states, inputs)
        samples = map(SampledRow._make, table.tolist())
        for _, decision, block in wanted:
            drawn = list(islice(samples, decision.width))
            survivals = accumulate((sample.confidence for sample in drawn), mul)
            worthwhile = takewhile(decision.min_confidence.__le__, survivals)
            block += (int(sample.token) for sample, _ in zip(drawn, worthwhile, strict=False))
        return blocks
