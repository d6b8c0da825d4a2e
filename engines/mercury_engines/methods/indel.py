"""LLaDA2.2's sampler, in which the model may also delete a position of its block, or insert a mask into it.

Tokens move while the block is open, so none is final until it closes. This follows SGLang's
`JointThresholdInDel`, whose bounds make sure that a block always closes.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from mercury_engines.methods.mask_filler import MaskFiller
from mercury_engines.methods.open_block import BlockPlan, OpenBlock
from mercury_engines.methods.orders import Proposal
from mercury_engines.sample.constraints import allowed_next
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.state.request import Logprob
from mercury_engines.state.sequence import SequenceState

Redraw = Callable[..., Proposal]
"""Takes an offset and then token ids, and samples that position again without those."""


class _Slot(NamedTuple):
    """What moves with a token."""

    token: int
    is_original: bool = False
    """Whether the position was a mask when the block opened."""
    logprob: Logprob | None = None


@dataclass
class IndelBlock(OpenBlock):
    """An open block whose positions may be deleted and split."""

    delete_id: int = 0
    split_id: int = 0
    slots: list[_Slot] = field(init=False)
    _is_closed: bool = False
    _seen: set[tuple[int, ...]] = field(default_factory=set)
    _tried: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.slots = [_Slot(token, at in self.masked) for at, token in enumerate(self.tokens)]

    @property
    def num_final(self) -> int:
        return len(self.tokens) if self._is_closed else self.num_checked

    def to_predict(self) -> list[int]:
        return list(range(self.num_checked, len(self.tokens)))

    def guesses(self, proposals: Mapping[int, Proposal]) -> dict[int, int]:
        edits = (self.mask_id, self.delete_id, self.split_id)
        return {at: token for at, token in super().guesses(proposals).items() if token not in edits}

    def choose(
        self, proposals: dict[int, Proposal], redraw: Redraw, must_wait: Callable[[int], bool]
    ) -> list[int]:
        """Returns the offsets that this step writes, after amending their proposals. It may close the block."""
        plan, original = self.plan, {at for at in self.masked if self.slots[at].is_original}
        self._post_steps += not original
        last_step = min(len(self.tokens) + plan.max_post_steps + 1, plan.max_steps or 10**9)
        is_last = self.step + 1 >= last_step or (
            not original and self._post_steps >= plan.max_post_steps
        )
        is_last |= 0 < plan.max_post_steps <= self._post_steps
        for at in () if is_last else original:
            if proposals[at].token == self.mask_id:
                proposals[at] = redraw(at, self.mask_id)

        fills = sorted(self.masked, key=lambda at: -proposals[at].confidence)
        if original and not is_last:
            # Taking one more than the inserted masks fills in at least one original mask.
            least = len(self.masked) - len(original) + 1
            sure = sum(plan.is_sure(proposals[at].confidence) for at in fills)
            more = fills[least : max(sure, least - 1 + self._quota())]
            fills = fills[:least] + [at for at in more if not must_wait(at)]
            if not plan.max_post_steps and original <= set(fills):
                is_last, fills = True, sorted(self.masked)
        edit_above = 1.0 if plan.editing_threshold is None else plan.editing_threshold
        writes = fills + [
            at
            for at, (token, confidence, *_) in proposals.items()
            if at not in self.masked and token != self.tokens[at] and confidence > edit_above
        ]
        self._is_closed = is_last or not writes
        edits = (self.mask_id, self.delete_id, self.split_id)
        if is_last:
            proposals |= {at: redraw(at, *edits) for at in writes if proposals[at].token in edits}
        elif tuple(self.tokens) in self._seen:
            self._break_loop(proposals, writes, redraw, original)
        self._seen.add(tuple(self.tokens))
        return writes

    def write(self, written: Mapping[int, tuple[int, Logprob | None]]) -> None:
        """Applies the step's tokens, and then cuts or pads the block to its size."""
        slots: list[_Slot] = []
        for at, slot in enumerate(self.slots):
            token, logprob = written.get(at, (slot.token, slot.logprob))
            if at in written:
                self._tried[at].add(token)
            if at in written and token == self.split_id:
                slots += _Slot(self.mask_id), slot
            elif at not in written or token != self.delete_id:
                slots.append(_Slot(token, slot.is_original, logprob))
        size = len(self.slots)
        self.slots = (slots + [_Slot(self.mask_id)] * size)[:size]
        self.tokens[:] = (slot.token for slot in self.slots)
        self.masked = {at for at in self.to_predict() if self.tokens[at] == self.mask_id}
        self.step += 1

    def _break_loop(
        self, proposals: dict[int, Proposal], writes: list[int], redraw: Redraw, original: set[int]
    ) -> None:
        """The block has been in this state before, so its least sure change tries a token that is new there."""
        if changes := [at for at in sorted(writes) if proposals[at].token != self.tokens[at]]:
            at = min(changes, key=lambda at: proposals[at].confidence)
            excluded = [*self._tried[at], self.mask_id] if at in original else [*self._tried[at]]
            if excluded:
                proposals[at] = redraw(at, *excluded)


class IndelFiller(MaskFiller):
    """A `MaskFiller` whose blocks are `IndelBlock`s."""

    settings = ("threshold", "steps_per_block", "steps", "block_size")

    def open(self, sequence: SequenceState, start: int, rung: str) -> OpenBlock:
        assert self.decoding.indel_ids is not None
        block, (delete_id, split_id) = super().open(sequence, start, rung), self.decoding.indel_ids
        fields = block.start, block.tokens, block.num_fixed, block.mask_id, block.plan
        return IndelBlock(*fields, delete_id=delete_id, split_id=split_id)

    def sampler_input(self, sequence: SequenceState, block: OpenBlock) -> SamplerInput:
        """The model may mask a position again, so the mask is not banned."""
        return super().sampler_input(sequence, block)._replace(banned=None)

    def _plan(
        self, sequence: SequenceState, start: int, end: int, masks: int, rung: str
    ) -> BlockPlan:
        return replace(super()._plan(sequence, start, end, masks, rung), refine_steps=0)

    def _advance(
        self,
        sequence: SequenceState,
        block: OpenBlock,
        proposals: dict[int, Proposal],
        sampled: SamplerOutput,
        always: int | None,
    ) -> None:
        assert isinstance(block, IndelBlock)
        first = block.num_checked

        def redraw(offset: int, *excluded: int) -> Proposal:
            allowed = allowed_next(sequence) if offset == first else None
            if allowed is not None and allowed.sum() == allowed[list(set(excluded))].sum():
                return proposals[offset]
            row = sampled.again(offset - first, excluded, allowed)
            return Proposal(row.token, row.confidence, row.confidence)

        must_wait = partial(self._must_wait, sequence, block, proposals)
        written = {}
        for at in block.choose(proposals, redraw, must_wait):
            token = proposals[at].token
            written[at] = (
                token,
                sampled.logprobs[at - first].of(token) if sampled.logprobs else None,
            )
        block.write(written)
        for at in range(len(sequence.tokens) - block.start, len(block.slots)):
            if logprob := block.slots[at].logprob:
                sequence.logprobs[block.start + at] = logprob
