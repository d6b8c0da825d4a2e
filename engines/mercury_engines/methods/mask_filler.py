"""What the `masked` and `block` methods share: planning a block, and filling in its masks from the logits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mercury_engines.errors import RequestError
from mercury_engines.hooks import HIGH
from mercury_engines.methods import pace
from mercury_engines.methods.method import StepResult
from mercury_engines.methods.open_block import BlockPlan, OpenBlock
from mercury_engines.methods.orders import Proposal, measures_for, propose
from mercury_engines.methods.schedules import DEFAULT_EPS, quotas
from mercury_engines.models.families import Decoding
from mercury_engines.runner.work import StepWork
from mercury_engines.sample import credit
from mercury_engines.sample.constraints import allowed_next, feed_constraint
from mercury_engines.sample.draw import GREEDY, RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sample.processors import processors_for
from mercury_engines.sampling import PRESET_REFINE_STEPS, PRESET_SCHEDULE, STEP_WINDOW, Sampling
from mercury_engines.state.sequence import SequenceState

_SETTINGS = (
    "threshold", "steps_per_block", "steps", "block_size", "sub_block_size",
    "schedule", "eps", "order", "confidence", "refine_steps", "factor", "credit",
)  # fmt: skip
_MAX_POST_STEPS = 16  # LLaDA2.1's default.


class BlockPace(NamedTuple):
    """What a rung, or else a request's own settings, ask of every block."""

    threshold: float | None
    step_cap: int | None
    editing_threshold: float | None
    refine_steps: int = 0


class MaskFiller:
    """Opens blocks according to a request's settings and rung, and advances them one step at a time."""

    settings: Sequence[str] = _SETTINGS
    """The method-specific fields of `Sampling` that it honours, besides those of token editing."""
    editing_settings: Sequence[str] = ("editing_threshold", "max_post_steps")

    def __init__(
        self, decoding: Decoding, mask_id: int, edits_by_default: bool, max_model_len: int
    ) -> None:
        self.decoding = decoding
        self.mask_id = mask_id
        self.block_size = decoding.block_size or STEP_WINDOW
        self._edits_by_default = edits_by_default
        self._max_model_len = max_model_len
        self._seed_passes = int(decoding.seed != "none")

    def check(self, sequence: SequenceState, method: str, own_settings: Sequence[str] = ()) -> None:
        """Validates the request's settings and sets its rung. The sequence must already have its grid."""
        sampling = sequence.sampling
        editing = () if self.decoding.editing_threshold is None else self.editing_settings
        honoured = (*self.settings, *editing, *own_settings)
        pace.check_settings(sampling, method, honoured, self._fewest_steps(sequence))
        for name in ("block_size", "steps", "steps_per_block"):
            if (getattr(sampling, name) or 0) > self._max_model_len:
                message = f"{name} must be at most the context length, {self._max_model_len}"
                raise RequestError(message, name)
        sequence.rung = pace.rung_of(sampling, *self._own_pace(sampling))

    def open(self, sequence: SequenceState, start: int, rung: str) -> OpenBlock:
        """Opens the block at `start`. After a restart, it is denoised again and gives the same tokens."""
        end = start + sequence.grid.size
        if not self.decoding.full_last_block:
            end = min(end, sequence.max_length)
        given = max(sequence.prompt_length, start + self._seed_passes)
        fixed = sequence.tokens[start : given if self.replays(sequence) else None]
        masks = [self.mask_id] * (end - start - len(fixed))
        plan = self._plan(sequence, start, end, len(masks), rung)
        return OpenBlock(start, fixed + masks, len(fixed), self.mask_id, plan)

    def replays(self, sequence: SequenceState) -> bool:
        """Whether a restart denoises the block's output again. A constraint has already consumed that."""
        return not sequence.constraint

    def is_exact(self, sequence: SequenceState) -> bool:
        """Whether the answer is the same however its masks are grouped into steps."""
        return False

    def width_of(self, sequence: SequenceState) -> int:
        """Returns how many positions the sequence denoises together."""
        return sequence.grid.size

    def with_masks(self, canvas: Sequence[int | None]) -> list[int]:
        return [self.mask_id if token is None else token for token in canvas]

    def block_at(self, sequence: SequenceState, rung: str) -> OpenBlock:
        """Returns the sequence's open block, opening one if need be.

        If the rung has changed, the remaining masks are planned as `rung` would plan a block of that size.
        """
        if not isinstance(sequence.block, OpenBlock):
            start = sequence.grid.block_start(len(sequence.tokens))
            sequence.block = self.open(sequence, start, rung)
        block = sequence.block
        if rung != block.plan.rung and block.masked:
            masks = len(block.masked)
            plan = self._plan(sequence, block.end - masks, block.end, masks, rung)
            block.plan = replace(
                plan,
                quotas=(0,) * block.step + plan.quotas,
                max_steps=plan.max_steps and block.step + plan.max_steps,
            )
        return block

    def sampler_input(self, sequence: SequenceState, block: OpenBlock) -> SamplerInput:
        """Returns how to sample the positions that the block's next step predicts."""
        sampling, positions = sequence.sampling, [block.start + at for at in block.to_predict()]
        if sampling.temperature or block.plan.order == "random":
            rules = [RowSampling.at(sampling, sequence.seed, at, block.step) for at in positions]
        else:
            rules = [GREEDY] * len(positions)
        tempered, measures = self.decoding.tempered_confidence, measures_for(block.plan.order)
        inputs = SamplerInput(rules, self.mask_id, tempered, measures, logprobs=sampling.logprobs)
        if sampling.credit:
            offsets = block.to_predict()
            credits = [block.credits.get(at, {}) if at in block.masked else None for at in offsets]
            inputs = inputs._replace(credits=credits)
        if not sampling.alters_logits:
            return inputs
        start = block.start + block.num_fixed
        return inputs._replace(processors=processors_for(sequence, start, block.written, positions))

    def fill(self, work: StepWork, sampled: SamplerOutput, always: int | None = None) -> StepResult:
        """Takes one denoising step, and closes the block if it is finished. `always` is an offset to fill.

        The block is also closed if the constraint rejects a token, because everything to the right was written
        to follow that token. The next step then opens the block again from there.
        """
        sequence, block = work.sequence, work.sequence.block
        assert isinstance(block, OpenBlock)
        num_sent = len(sequence.tokens) - block.start
        proposals = self._proposals(work, block, sampled)
        self._advance(sequence, block, proposals, sampled, always)

        first = block.start + block.num_checked
        run = sequence.until_end(block.tokens[block.num_checked : block.num_final], first)
        is_exact = bool(sequence.constraint) and self.is_exact(sequence)
        passed = feed_constraint(sequence, run, by_mask=is_exact)
        block.num_checked += passed
        ended = passed > 0 and sequence.ends_with(run[passed - 1], first + passed - 1)
        # A constraint can be replayed only from where a block opens, so tokens are held until the block closes.
        holds = sequence.constraint and not is_exact
        may_release = holds and block.may_close_early
        if ended or passed < len(run) or block.num_checked == len(block.tokens) or may_release:
            sequence.block = None
        tokens = [] if holds and sequence.block else block.tokens[num_sent : block.num_checked]
        unsettled = list(block.guesses(proposals).items())[num_sent + len(tokens) :]
        masks = [index for index, (at, _) in enumerate(unsettled) if at in block.masked]
        return StepResult(tokens, unsettled=[token for _, token in unsettled], masks=masks)

    def _advance(
        self,
        sequence: SequenceState,
        block: OpenBlock,
        proposals: dict[int, Proposal],
        sampled: SamplerOutput,
        always: int | None,
    ) -> None:
        num_sent, before = len(sequence.tokens) - block.start, list(block.tokens)
        logprobs = dict(zip(proposals, sampled.logprobs, strict=False))
        must_wait = partial(self._must_wait, sequence, block, proposals)
        block.advance(proposals, always if always in proposals else None, must_wait)
        for offset in logprobs.keys() - block.masked:
            if offset >= num_sent and block.tokens[offset] != before[offset]:
                sequence.logprobs[block.start + offset] = logprobs[offset].of(block.tokens[offset])

    def _must_wait(
        self, sequence: SequenceState, block: OpenBlock, proposals: dict[int, Proposal], offset: int
    ) -> bool:
        """Whether `high` would leave this position for later, and no lower rung may write its token."""
        if block.plan.rung == HIGH or sequence.request.is_strict is None:
            return False
        token, confidence, *_ = proposals[offset]
        if self.decoding.threshold is not None and confidence > self.decoding.threshold:
            return False
        left = [*sequence.tokens[: block.start], *[*block.guesses(proposals).values()][:offset]]
        return sequence.request.is_strict(left[sequence.prompt_length :], token)

    def _proposals(
        self, work: StepWork, block: OpenBlock, sampled: SamplerOutput
    ) -> dict[int, Proposal]:
        assert work.sampler_input is not None
        sequence, offsets = work.sequence, block.to_predict()
        # The constraint's allowed tokens are known only for the leftmost open position.
        allowed = allowed_next(sequence) if offsets[0] == block.num_checked else None
        samples = sampled.take(len(offsets), allowed)
        for offset, row in zip(offsets, samples, strict=True):
            if sequence.sampling.credit and offset in block.masked:
                earlier = block.credits.get(offset, {})
                block.credits[offset] = credit.after_step(earlier, int(row.favourite), row.credit)
        rows = zip(offsets, samples, work.sampler_input.rules, strict=True)
        proposals = {offset: propose(block.plan.order, row, rule) for offset, row, rule in rows}
        # When a restart replays a block, rounding differences must not change tokens that were already output.
        for offset in proposals.keys() & block.to_replay(len(sequence.tokens) - block.start):
            token = sequence.tokens[block.start + offset]
            proposals[offset] = proposals[offset]._replace(token=token)
        return proposals

    def _own_pace(self, sampling: Sampling) -> list[object]:
        """Returns the settings that take a request off the ladder, or None for each that is not set."""
        steps = sampling.steps, sampling.steps_per_block
        return [sampling.threshold, *steps, sampling.factor, sampling.credit or None]

    def _fewest_steps(self, sequence: SequenceState) -> int:
        return -(-STEP_WINDOW * (1 + self._seed_passes) // self.width_of(sequence))

    def _pace(self, sequence: SequenceState, rung: str) -> BlockPace:
        sampling, decoding = sequence.sampling, self.decoding
        threshold, editing = sampling.threshold, sampling.editing_threshold
        cap, refine = pace.step_cap(sampling, self._fewest_steps(sequence)), sampling.refine_steps
        if rung in pace.LADDER:
            threshold = min(pace.LADDER[rung].threshold, decoding.threshold or 1)
            cap = pace.LADDER[rung].step_cap
        elif rung == HIGH and sampling.quality:  # If no quality is set, a step fills one token.
            threshold = decoding.threshold
        elif sampling.preset and threshold is None:
            # Without the threshold, a step cap would be slower than `high` on easy text.
            threshold = decoding.threshold
        elif sampling.credit and threshold is None and not sampling.factor:
            threshold = decoding.threshold or credit.DEFAULT_THRESHOLD
        if editing is None and self._edits_by_default and sampling.quality:
            editing = decoding.editing_threshold
        if refine is None:
            refine = PRESET_REFINE_STEPS if sampling.preset else 0
        return BlockPace(threshold, cap, editing, refine)

    def _plan(
        self, sequence: SequenceState, start: int, end: int, masks: int, rung: str
    ) -> BlockPlan:
        sampling, decoding = sequence.sampling, self.decoding
        threshold, cap, editing, refine = self._pace(sequence, rung)
        total, max_steps = sequence.max_length - sequence.prompt_length, None
        if cap:
            begin, finish = (max(0, index - sequence.prompt_length) for index in (start, end))
            seeding = self._seed_passes if start >= sequence.prompt_length else 0
            max_steps = pace.steps_between(cap, begin, finish, total, 1 + self._seed_passes)
            max_steps -= seeding
        of_all_steps = sampling.steps and -(-sampling.steps * masks // total)
        steps = min(filter(None, (max_steps, sampling.steps_per_block, of_all_steps)), default=None)

        refine = min(refine, (steps or masks) - 1, masks)
        schedule = sampling.schedule or (
            PRESET_SCHEDULE if sampling.preset else decoding.schedule if steps else "linear"
        )
        # The published samplers share `steps_per_block` over the whole block, fixed tokens included.
        width = end - start if sampling.steps_per_block else masks
        eps = DEFAULT_EPS if sampling.eps is None else sampling.eps
        post_steps = _MAX_POST_STEPS if sampling.max_post_steps is None else sampling.max_post_steps
        return BlockPlan(
            rung=rung,
            quotas=tuple(quotas(schedule, width, steps - refine if steps else masks, eps)),
            order=sampling.ranking or ("confidence" if sampling.factor else decoding.order),
            factor=sampling.factor,
            threshold=threshold,
            threshold_inclusive=decoding.threshold_inclusive,
            sub_block_size=sampling.sub_block_size or decoding.sub_block_size,
            refine_steps=refine,
            refines_from_savings=sampling.refine_steps is None,
            editing_threshold=editing,
            max_post_steps=post_steps,
            max_steps=max_steps,
        )
