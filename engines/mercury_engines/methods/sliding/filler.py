"""Plans a sliding block, and decides which of the tokens that were written ahead are edited."""

import math
from dataclasses import replace

from mercury_engines.hooks import HIGH
from mercury_engines.methods import pace
from mercury_engines.methods.mask_filler import BlockPace, MaskFiller
from mercury_engines.methods.open_block import BlockPlan, OpenBlock
from mercury_engines.methods.orders import Proposal
from mercury_engines.methods.sliding.block import SlidingBlock
from mercury_engines.models.families import Decoding
from mercury_engines.sample.draw import RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sample.processors import processors_for
from mercury_engines.sampling import CUSTOM, LOW, Sampling
from mercury_engines.state.sequence import SequenceState

_CATCHING_UP = 1.5
"""Under a limit, masks are forced once the remaining steps need this many times the average pace."""
_LENIENT = 0.99
_EDITING_THRESHOLDS = {HIGH: 0.0, "medium": _LENIENT}
"""The rungs that edit. They fill in masks as boldly as `low`, which keeps whatever it writes."""


def counts_steps(sampling: Sampling, decoding: Decoding) -> bool:
    """Whether a request may have a limit on its steps or on its edits."""
    own = sampling.denoising_steps, sampling.preset, sampling.steps, sampling.steps_per_block
    return bool(decoding.step_cap or sampling.refine_steps or any(own))


class SlidingFiller(MaskFiller):
    """A `MaskFiller` whose blocks are `SlidingBlock`s."""

    editing_settings = ("editing_threshold",)

    def open(self, sequence: SequenceState, start: int, rung: str) -> OpenBlock:
        block = super().open(sequence, start, rung)
        return SlidingBlock(block.start, block.tokens, block.num_fixed, block.mask_id, block.plan)

    def replays(self, sequence: SequenceState) -> bool:
        return super().replays(sequence) and not self.is_exact(sequence)

    def is_exact(self, sequence: SequenceState) -> bool:
        is_limited = counts_steps(sequence.sampling, self.decoding) or sequence.sampling.credit
        return not is_limited and self._pace(sequence, sequence.rung).editing_threshold == 0

    def width_of(self, sequence: SequenceState) -> int:
        return sequence.sampling.block_size or self.block_size

    def sampler_input(self, sequence: SequenceState, block: OpenBlock) -> SamplerInput:
        assert isinstance(block, SlidingBlock)
        inputs, offsets = super().sampler_input(sequence, block), block.to_predict()
        if sequence.sampling.temperature:
            # With the same noise in every step, a token and the row that confirms it tend to agree.
            sampling, seed = sequence.sampling, sequence.seed
            rules = [RowSampling.at(sampling, seed, block.start + at) for at in offsets]
            inputs = inputs._replace(rules=rules)
        if not block.to_confirm():
            return inputs if len(offsets) > 1 else inputs._replace(measures=())
        # A penalty must not count the token that is being judged.
        start, processors = block.start + block.num_fixed, []
        for at in block.to_confirm():
            left = block.tokens[block.num_fixed : at]
            processors += processors_for(sequence, start, left, [block.start + at])
        return inputs._replace(
            drafts=[block.tokens[at] for at in offsets],
            processors=[*processors, *inputs.processors[len(processors) :]],
        )

    def _pace(self, sequence: SequenceState, rung: str) -> BlockPace:
        """Refining would mask tokens far from the first mask, which it was not trained for, so it edits."""
        sampling, decoding = sequence.sampling, self.decoding
        editing = _EDITING_THRESHOLDS.get(rung) if self._edits_by_default else None
        if rung == CUSTOM:
            cap = pace.step_cap(sampling, self._fewest_steps(sequence))
            by_default = None if sampling.factor else decoding.threshold
            threshold = by_default if sampling.threshold is None else sampling.threshold
        else:
            cap = decoding.step_cap
            threshold = decoding.lower_thresholds.get(
                rung if editing is None else LOW, decoding.threshold
            )
        if sampling.editing_threshold is not None:
            editing = sampling.editing_threshold
        elif sampling.refine_steps and editing is None:
            editing = _LENIENT
        return BlockPace(threshold, cap, editing)

    def _own_pace(self, sampling: Sampling) -> list[object]:
        editing = sampling.editing_threshold, sampling.refine_steps or None
        return [*super()._own_pace(sampling), *editing]

    def _plan(
        self, sequence: SequenceState, start: int, end: int, masks: int, rung: str
    ) -> BlockPlan:
        plan, sampling = super()._plan(sequence, start, end, masks, rung), sequence.sampling
        quotas, steps = plan.quotas, len(plan.quotas)
        if not counts_steps(sampling, self.decoding):
            quotas = ()
        elif sampling.schedule is None:
            # These add up to more than the masks, so that none is forced until the block is well behind.
            most = min(self.width_of(sequence), math.ceil(_CATCHING_UP * masks / steps))
            quotas = (most,) * steps
        edits = sampling.refine_steps or sequence.grid.size
        return replace(plan, quotas=quotas, max_post_steps=edits)

    def _advance(
        self,
        sequence: SequenceState,
        block: OpenBlock,
        proposals: dict[int, Proposal],
        sampled: SamplerOutput,
        always: int | None,
    ) -> None:
        assert isinstance(block, SlidingBlock)
        for index, offset in enumerate(block.to_confirm()):
            is_wrong = _is_wrong(sequence, block, offset, proposals[offset])
            token = proposals[offset].token if is_wrong else block.tokens[offset]
            if sampled.logprobs and block.start + offset >= len(sequence.tokens):
                sequence.logprobs[block.start + offset] = sampled.logprobs[index].of(token)
            if is_wrong:
                block.edit(offset, token)
                return
        super()._advance(sequence, block, proposals, sampled, always)
        # When a restart replays a block, rounding differences must not change tokens that were already output.
        if (num_sent := len(sequence.tokens) - block.start) > block.num_checked:
            end = min(num_sent, block.num_final)
            block.tokens[:end] = sequence.tokens[block.start :][:end]


def _is_wrong(
    sequence: SequenceState, block: SlidingBlock, offset: int, proposal: Proposal
) -> bool:
    """Whether to replace a token with the proposal, which saw exactly the text to its left."""
    token, num_sent = block.tokens[offset], len(sequence.tokens) - block.start
    if token == proposal.token:
        return False
    if offset < num_sent or -math.expm1(proposal.gap) >= (block.plan.editing_threshold or 0):
        return True
    written, pair = block.tokens[num_sent:offset], (token, proposal.token)
    return any(sequence.stops_at(each) or sequence.is_strict(written, each) for each in pair)
