"""Fills masks in one open block at a time, behind which the cache is exact."""

from torch import Tensor

from mercury_engines.denoise.constraints import allowed_next, num_passing
from mercury_engines.denoise.logits_processors import processor_for
from mercury_engines.denoise.mask_filler import MaskFiller
from mercury_engines.denoise.method import Advance, FixedWidth, Needs, Work, context_span
from mercury_engines.denoise.open_block import OpenBlock
from mercury_engines.denoise.sampler import GREEDY, Rule
from mercury_engines.denoise.sampler_output import SamplerInput, SamplerOutput
from mercury_engines.errors import RequestError
from mercury_engines.state.grid import Grid
from mercury_engines.state.sequence import SequenceState


def block_needs(sequence: SequenceState) -> Needs:
    """A finished block is committed by the next step's pass, so one block's worth is no backlog."""
    grid, length = sequence.grid, len(sequence.tokens)
    start = grid.block_start(length)
    backlog = max(0, start - grid.size - sequence.num_cached)
    return Needs(backlog, length, min(start, length - 1), 2 * grid.size)


class BlockDiffusion(FixedWidth):
    def __init__(self, filler: MaskFiller) -> None:
        self._filler = filler
        self._decoding = filler.decoding
        self.block_size = filler.block_size

    def start(self, sequence: SequenceState) -> None:
        decoding = self._decoding
        size = sequence.sampling.block_size or decoding.block_size or 1
        if size == 1 and decoding.seed != "none":
            raise RequestError(
                "block_size must be 2 or more: this model seeds each block's first token",
                "block_size",
            )
        sequence.grid = Grid(
            size, sequence.prompt_length * decoding.blocks_from_prompt, decoding.causal_context
        )
        self._filler.check(sequence, "block")

    def needs(self, sequence: SequenceState) -> Needs:
        return block_needs(sequence)

    def update(self, work: Work, hidden: Tensor, picks: SamplerOutput) -> Advance:
        sequence, block = work.sequence, work.sequence.block
        if isinstance(block, OpenBlock):
            advance = self._filler.fill(work, picks)
            return advance._replace(num_committed=block.start - sequence.num_cached)
        end = len(sequence.tokens)
        seed = [pick.token for pick in picks.take(1, allowed_next(sequence))]
        if picks.odds:
            sequence.logprobs[end] = picks.odds[0].of(seed[0])
        # Without a seed the pass is repeated, so its last row must stay uncached.
        return Advance(seed, len(work.span.tokens)) if num_passing(sequence, seed) else Advance([])

    def _work(self, sequence: SequenceState, rung: str) -> Work:
        start = sequence.grid.block_start(len(sequence.tokens))
        if not isinstance(sequence.block, OpenBlock):
            if self._decoding.seed != "none" and start == len(sequence.tokens):
                return self._seeding(sequence, rung)
            sequence.block = self._filler.open(sequence, start, rung)
        block = sequence.block
        self._filler.repace(sequence, block, rung)
        first_row = start - sequence.num_cached - self._decoding.shifted
        rows = [first_row + offset for offset in block.to_predict()]
        span = context_span(sequence, start, block.tokens)
        return Work(sequence, span, rows, block.plan.rung, ask=self._filler.ask(sequence, block))

    def _seeding(self, sequence: SequenceState, rung: str) -> Work:
        end = len(sequence.tokens)
        greedy = self._decoding.seed == "greedy"
        ask = SamplerInput(
            [GREEDY if greedy else Rule.at(sequence.sampling, sequence.seed, end)],
            self._filler.mask_id,
            logprobs=sequence.sampling.logprobs,
            processors=processor_for(sequence, end, (), [end]),
        )
        return Work(
            sequence, context_span(sequence, end), [sequence.num_uncached - 1], rung, ask=ask
        )
