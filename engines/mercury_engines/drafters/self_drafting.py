"""Self-speculative drafting, for a diffusion model that can also decode autoregressively."""

from collections.abc import Sequence
from itertools import islice

import torch

from mercury_engines.backends.base import Backend
from mercury_engines.drafters.base import Draft, Drafter, DraftWork, LoadedModel
from mercury_engines.runner.work import context_span
from mercury_engines.sample.draw import RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.table import SampledRow, sample_states


class SelfDrafter(Drafter):
    """Drafts a block with one denoising pass of the model itself, over masks after the newest token."""

    full_passes = 1

    def __init__(self, backend: Backend, block_size: int, mask_id: int) -> None:
        self._backend = backend
        self._mask_id = mask_id
        self.block_size = block_size - 1  # The newest token takes the block's first slot.

    @classmethod
    def for_model(cls, loaded: LoadedModel) -> Drafter | None:
        size, mask_id = loaded.model.config.decoding.block_size, loaded.limits.mask_token_id
        return cls(loaded.backend, size, mask_id) if size and mask_id is not None else None

    def draft(self, works: Sequence[DraftWork]) -> list[Draft]:
        spans = [
            context_span(s, s.num_cached, s.uncached + [self._mask_id] * d.width)
            for s, d, _ in works
        ]
        hidden = self._backend.forward(spans).hidden.split([len(span.tokens) for span in spans])
        rules, excluded = list[RowSampling](), list[list[int]]()
        for (sequence, _, _), own in zip(works, hidden, strict=True):
            end = len(sequence.tokens)
            positions = range(end, end + len(own) - 1)
            rules += (RowSampling.at(sequence.sampling, sequence.seed, at) for at in positions)
            excluded += [sequence.undraftable] * len(positions)
        inputs = SamplerInput(rules, self._mask_id, measures=["confidence"], excluded=excluded)
        states = torch.cat([own[1:] for own in hidden])
        table = sample_states(self._backend, self._backend.head, states, inputs)
        samples, drafts = map(SampledRow._make, table.tolist()), [Draft() for _ in works]
        for (_, decision, _), draft in zip(works, drafts, strict=True):
            for sample in list(islice(samples, decision.width)):
                if not draft.survival * sample.confidence >= decision.min_confidence:
                    break
                draft.add(int(sample.token), sample.confidence)
        return drafts
