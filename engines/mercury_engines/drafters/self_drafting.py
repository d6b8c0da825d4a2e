"""Self-speculative drafting, for a diffusion model that can also decode autoregressively."""

from collections.abc import Sequence
from itertools import islice

import torch

from mercury_engines.backends.base import Backend, Span
from mercury_engines.drafters.base import Draft, Drafter, DraftWork, LoadedModel
from mercury_engines.models.families import Decoding
from mercury_engines.runner.work import context_span
from mercury_engines.sample.draw import RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.table import SampledRow, sample_states
from mercury_engines.state.sequence import SequenceState


class SelfDrafter(Drafter):
    """Drafts a block with one denoising pass of the model itself, over masks after the newest token."""

    full_passes = 1

    def __init__(self, backend: Backend, decoding: Decoding, mask_id: int) -> None:
        self._backend, self._mask_id, self._slides = backend, mask_id, decoding.slides
        size = decoding.block_size or 1
        # A sliding block starts after the newest token. In any other, that token takes the first slot.
        self.block_size = size if decoding.slides else size - 1

    @classmethod
    def for_model(cls, loaded: LoadedModel) -> Drafter | None:
        decoding, mask_id = loaded.model.config.decoding, loaded.limits.mask_token_id
        return None if mask_id is None else cls(loaded.backend, decoding, mask_id)

    def draft(self, works: Sequence[DraftWork]) -> list[Draft]:
        spans = [self._span(work.sequence, work.decision.width) for work in works]
        hidden = self._backend.forward(spans).hidden.split([len(span.tokens) for span in spans])
        rules, excluded = list[RowSampling](), list[list[int]]()
        for sequence, decision, _ in works:
            end = len(sequence.tokens)
            positions = range(end, end + decision.width)
            rules += (RowSampling.at(sequence.sampling, sequence.seed, at) for at in positions)
            excluded += [sequence.undraftable] * len(positions)
        inputs = SamplerInput(rules, self._mask_id, measures=["confidence"], excluded=excluded)
        states = torch.cat([own[-w.decision.width :] for w, own in zip(works, hidden, strict=True)])
        table = sample_states(self._backend, self._backend.head, states, inputs)
        samples, drafts = map(SampledRow._make, table.tolist()), [Draft() for _ in works]
        for (_, decision, _), draft in zip(works, drafts, strict=True):
            for sample in list(islice(samples, decision.width)):
                if not draft.survival * sample.confidence >= decision.min_confidence:
                    break
                draft.add(int(sample.token), sample.confidence)
        return drafts

    def _span(self, sequence: SequenceState, width: int) -> Span:
        """Its last `width` rows predict the drafts."""
        if not self._slides:
            block = sequence.uncached + [self._mask_id] * width
            return context_span(sequence, sequence.num_cached, block)
        tokens = sequence.uncached + [self._mask_id] * (width - 1)
        return Span.causal(tokens, sequence.pages, sequence.num_cached, sequence.request.adapter)
