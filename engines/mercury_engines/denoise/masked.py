"""Fills masks on a canvas that attends in both directions, so that no exact cache exists."""

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.denoise.mask_filler import MaskFiller
from mercury_engines.denoise.method import Advance, FixedWidth, Needs, Work
from mercury_engines.denoise.open_block import OpenBlock
from mercury_engines.denoise.sampler_output import SamplerOutput
from mercury_engines.state.grid import Grid
from mercury_engines.state.sequence import SequenceState

_GROWING_BLOCK = 32  # For a family that has no blocks, when its canvas must grow.


class MaskedDiffusion(FixedWidth):
    """With an approximate cache, a block's first pass stores keys that its later passes reuse:
    those before the block for `prefix`, and those on both sides for `dual`."""

    def __init__(self, filler: MaskFiller) -> None:
        self._filler = filler
        self._shifted = filler.decoding.shifted
        self.block_size = filler.block_size

    def start(self, sequence: SequenceState) -> None:
        sampling, whole = sequence.sampling, sequence.max_length - sequence.prompt_length
        grows = sampling.canvas is not None and sampling.canvas < whole
        size = (
            sampling.block_size
            or self._filler.decoding.block_size
            or (_GROWING_BLOCK if grows else whole)
        )
        sequence.grid = Grid(size, sequence.prompt_length)
        self._filler.check(sequence, "masked", ("cache", "canvas", "suffix"))

    def needs(self, sequence: SequenceState) -> Needs:
        # Held with or without a cache: the pool's size then also bounds how large a pass can be.
        canvas = _canvas_end(sequence) + len(sequence.sampling.suffix or ())
        return Needs(backlog=0, reserve=canvas, reusable=0, width=canvas)

    def update(self, work: Work, hidden: Tensor, picks: SamplerOutput) -> Advance:
        block, cache = work.sequence.block, work.sequence.sampling.cache
        assert isinstance(block, OpenBlock)
        if cache is None or block.step > 0:
            return self._filler.fill(work, picks)
        # Under a shift, the first token's row lies before the block, and only this pass has it.
        advance = self._filler.fill(work, picks, always=0 if self._shifted else None)
        # Attention does not care for the order of its keys, so the two sides are stored end to end.
        after = range(block.end, len(work.span.tokens)) if cache == "dual" else ()
        return advance._replace(stored=[*range(block.start), *after])

    def _work(self, sequence: SequenceState, rung: str) -> Work:
        if not isinstance(sequence.block, OpenBlock):
            sequence.block = self._filler.open(
                sequence, sequence.grid.block_start(len(sequence.tokens)), rung
            )
        block, cache = sequence.block, sequence.sampling.cache
        self._filler.repace(sequence, block, rung)
        masks = [block.mask_id] * (_canvas_end(sequence) - block.end)
        suffix = sequence.sampling.suffix or ()
        canvas = [*sequence.tokens[: block.start], *block.tokens, *masks, *suffix]
        length = len(canvas)
        offsets = block.to_predict()
        positions = range(length)
        if cache and block.step > 0 and not (self._shifted and offsets[0] == 0):
            positions = range(block.start, block.end if cache == "dual" else length)
        tokens = canvas[positions.start : positions.stop]
        span = Span(
            tokens,
            positions,
            [length] * len(tokens),
            sequence.pages,
            length - len(tokens),
            adapter=sequence.request.adapter,
        )
        first_row = block.start - positions.start - self._shifted
        rows = [first_row + offset for offset in offsets]
        return Work(sequence, span, rows, block.plan.rung, ask=self._filler.ask(sequence, block))


def _canvas_end(sequence: SequenceState) -> int:
    """The whole answer, or with `canvas` set, that many positions from the open block's start."""
    if sequence.sampling.canvas is None:
        return sequence.max_length
    start = sequence.grid.block_start(len(sequence.tokens))
    return min(sequence.max_length, start + max(sequence.sampling.canvas, sequence.grid.size))
