"""What `masked` and `block` have in common: planning a block, and filling it from logits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mercury_engines.denoise import pace
from mercury_engines.denoise.constraints import allowed_next, num_passing
from mercury_engines.denoise.logits_processors import processor_for
from mercury_engines.denoise.method import Advance, Work
from mercury_engines.denoise.open_block import BlockPlan, OpenBlock
from mercury_engines.denoise.orders import Proposal, measures_for, propose
from mercury_engines.denoise.sampler import GREEDY, Rule
from mercury_engines.denoise.sampler_output import SamplerInput, SamplerOutput
from mercury_engines.denoise.schedules import DEFAULT_EPS, quotas
from mercury_engines.errors import RequestError
from mercury_engines.hooks import HIGH
from mercury_engines.models.families import Decoding
from mercury_engines.sampling import PRESET_REFINE_STEPS, PRESET_SCHEDULE, STEP_WINDOW
from mercury_engines.state.sequence import SequenceState

_SETTINGS = (
    "threshold", "steps_per_block", "steps", "block_size", "sub_block_size",
    "schedule", "eps", "order", "confidence", "refine_steps",
)  # fmt: skip
_EDITING_SETTINGS = ("editing_threshold", "max_post_steps")
_EDITING_THRESHOLD, _MAX_POST_STEPS = 0.9, 16  # LLaDA2.1's own.


class MaskFiller:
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
        """Call once the sequence has its grid."""
        sampling = sequence.sampling
        editing = _EDITING_SETTINGS if self.decoding.editing_in_name else ()
        pace.check_settings(
            sampling, method, (*_SETTINGS, *editing, *own_settings), self._fewest_steps(sequence)
        )
        for name in ("block_size", "steps", "steps_per_block"):
            if (getattr(sampling, name) or 0) > self._max_model_len:
                raise RequestError(
                    f"{name} must be at most the context length, {self._max_model_len}", name
                )
        sequence.rung = pace.rung_of(
            sampling, sampling.threshold, sampling.steps, sampling.steps_per_block
        )

    def open(self, sequence: SequenceState, start: int, rung: str) -> OpenBlock:
        """The block at `start`. After a restart it is denoised anew, to the same tokens."""
        end = start + sequence.grid.size
        if not self.decoding.full_last_block:
            end = min(end, sequence.max_length)
        given = max(sequence.prompt_length, start + self._seed_passes)
        # A constraint has moved past the tokens that were sent, so they cannot be denoised again.
        fixed = sequence.tokens[start : None if sequence.constraint else given]
        masks = [self.mask_id] * (end - start - len(fixed))
        plan = self._plan(sequence, start, end, len(masks), rung)
        return OpenBlock(start, fixed + masks, len(fixed), self.mask_id, plan)

    def repace(self, sequence: SequenceState, block: OpenBlock, rung: str) -> None:
        """Fill the masks that are left as `rung` would a block of that many."""
        if rung != block.plan.rung and block.masked:
            masks = len(block.masked)
            plan = self._plan(sequence, block.end - masks, block.end, masks, rung)
            block.plan = replace(
                plan,
                quotas=(0,) * block.step + plan.quotas,
                max_steps=plan.max_steps and block.step + plan.max_steps,
            )

    def ask(self, sequence: SequenceState, block: OpenBlock) -> SamplerInput:
        """How to draw the positions that the block's next step predicts."""
        sampling, offsets = sequence.sampling, block.to_predict()
        rules = (
            [
                Rule.at(sampling, sequence.seed, block.start + offset, block.step)
                for offset in offsets
            ]
            if sampling.temperature or block.plan.order == "random"
            else [GREEDY] * len(offsets)
        )
        ask = SamplerInput(
            rules,
            self.mask_id,
            self.decoding.tempered_confidence,
            measures_for(block.plan.order),
            logprobs=sampling.logprobs,
        )
        if not sampling.steers:
            return ask
        start, positions = block.start + block.num_fixed, [block.start + at for at in offsets]
        return ask._replace(processors=processor_for(sequence, start, block.written, positions))

    def fill(self, work: Work, picks: SamplerOutput, always: int | None = None) -> Advance:
        """Take one step. A finished block is closed.

        So is one with a token that the constraint refuses: all to its right was written to follow
        that token, and the next step opens the block anew from there.
        """
        sequence, block = work.sequence, work.sequence.block
        assert isinstance(block, OpenBlock)
        num_sent = len(sequence.tokens) - block.start
        offers, before = self._offers(work, block, picks), list(block.tokens)
        odds = dict(zip(offers, picks.odds, strict=False))
        must_wait = partial(self._must_wait, sequence, block, offers)
        block.advance(offers, always if always in offers else None, must_wait)
        for offset in odds.keys() - block.masked:
            if offset >= num_sent and block.tokens[offset] != before[offset]:
                sequence.logprobs[block.start + offset] = odds[offset].of(block.tokens[offset])

        run = sequence.until_end(
            block.tokens[block.num_checked : block.num_final], block.start + block.num_checked
        )
        passed = num_passing(sequence, run)
        block.num_checked += passed
        ended = passed > 0 and sequence.ends_with(
            run[passed - 1], block.start + block.num_checked - 1
        )
        if ended or passed < len(run) or block.num_checked == len(block.tokens):
            sequence.block = None
        # A constraint can be replayed only from where a block opens, so it holds tokens back till then.
        held = sequence.constraint and sequence.block
        tokens = [] if held else block.tokens[num_sent : block.num_checked]
        return Advance(tokens, unsettled=block.guesses(offers)[num_sent + len(tokens) :])

    def _must_wait(
        self, sequence: SequenceState, block: OpenBlock, offers: dict[int, Proposal], offset: int
    ) -> bool:
        """Whether `high` would leave this position for later, and no lower rung may overrule it."""
        if block.plan.rung == HIGH or sequence.request.is_strict is None:
            return False
        token, confidence, _ = offers[offset]
        if self.decoding.threshold is not None and confidence > self.decoding.threshold:
            return False
        num_sent = len(sequence.tokens) - block.start
        return sequence.is_strict(block.guesses(offers)[num_sent:offset], token)

    def _offers(self, work: Work, block: OpenBlock, picks: SamplerOutput) -> dict[int, Proposal]:
        assert work.ask is not None
        sequence, offsets = work.sequence, block.to_predict()
        # Only the leftmost open position's mask is known yet.
        allowed = allowed_next(sequence) if offsets[0] == block.num_checked else None
        rows = zip(offsets, picks.take(len(offsets), allowed), work.ask.rules, strict=True)
        offers = {offset: propose(block.plan.order, pick, rule) for offset, pick, rule in rows}
        # Rounding must not unsay what a restart replays.
        for offset in offers.keys() & range(len(sequence.tokens) - block.start):
            offers[offset] = offers[offset]._replace(token=sequence.tokens[block.start + offset])
        return offers

    def _fewest_steps(self, sequence: SequenceState) -> int:
        return -(-STEP_WINDOW * (1 + self._seed_passes) // sequence.grid.size)

    def _plan(
        self, sequence: SequenceState, start: int, end: int, masks: int, rung: str
    ) -> BlockPlan:
        sampling, decoding = sequence.sampling, self.decoding
        threshold, editing = sampling.threshold, sampling.editing_threshold
        cap = pace.step_cap(sampling, self._fewest_steps(sequence))
        if rung in pace.LADDER:
            threshold, cap = pace.LADDER[rung].threshold, pace.LADDER[rung].step_cap
        elif rung == HIGH and sampling.quality:  # With no quality named, a step fills one token.
            threshold = decoding.threshold
        elif (
            sampling.preset and threshold is None
        ):  # Or it would be slower than `high` on easy text.
            threshold = decoding.threshold
        if editing is None and self._edits_by_default and sampling.quality:
            editing = _EDITING_THRESHOLD

        total, max_steps = sequence.max_length - sequence.prompt_length, None
        if cap:
            begin, finish = (max(0, index - sequence.prompt_length) for index in (start, end))
            seeding = self._seed_passes * (start >= sequence.prompt_length)
            max_steps = (
                pace.steps_between(cap, begin, finish, total, 1 + self._seed_passes) - seeding
            )
        of_all_steps = sampling.steps and -(-sampling.steps * masks // total)
        steps = min(filter(None, (max_steps, sampling.steps_per_block, of_all_steps)), default=None)

        refine = sampling.refine_steps
        refine = min(
            PRESET_REFINE_STEPS * bool(sampling.preset) if refine is None else refine,
            (steps or masks) - 1,
            masks,
        )
        schedule = sampling.schedule or (
            PRESET_SCHEDULE if sampling.preset else decoding.schedule if steps else "linear"
        )
        # The published samplers share `steps_per_block` over the whole block, fixed tokens included.
        width = end - start if sampling.steps_per_block else masks
        eps = DEFAULT_EPS if sampling.eps is None else sampling.eps
        return BlockPlan(
            rung=rung,
            quotas=tuple(quotas(schedule, width, steps - refine if steps else masks, eps)),
            order=sampling.ranking or decoding.order,
            threshold=threshold,
            threshold_inclusive=decoding.threshold_inclusive,
            sub_block_size=sampling.sub_block_size or decoding.sub_block_size,
            refine_steps=refine,
            refines_from_savings=sampling.refine_steps is None,
            editing_threshold=editing,
            max_post_steps=_MAX_POST_STEPS
            if sampling.max_post_steps is None
            else sampling.max_post_steps,
            max_steps=max_steps,
        )
