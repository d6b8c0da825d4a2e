"""The `masked` method: fills in masks on a canvas with bidirectional attention, so no KV cache is exact."""

from collections.abc import Sequence

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.hooks import Decision
from mercury_engines.methods.mask_filler import MaskFiller
from mercury_engines.methods.method import Diffusion, Needs, StepResult
from mercury_engines.methods.open_block import OpenBlock
from mercury_engines.runner.work import StepWork
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.state.grid import Grid
from mercury_engines.state.sequence import SequenceState

_GROWING_BLOCK = 32  # For a growing canvas, if the family has no block size of its own.


class MaskedDiffusion(Diffusion):
    """Masked diffusion, as in LLaDA and Dream, optionally with an approximate KV cache.

    A block's first pass then stores keys and values that its later passes reuse: those before the block for
    `prefix`, and those on both sides of it for `dual`.
    """

    def __init__(self, filler: MaskFiller) -> None:
        self._filler = filler
        self._shifted = filler.decoding.shifted
        self.block_size = filler.block_size

    def start(self, sequence: SequenceState) -> None:
        sampling, whole = sequence.sampling, sequence.max_length - sequence.prompt_length
        grows = sampling.canvas is not None and sampling.canvas < whole
        size = sampling.block_size or self._filler.decoding.block_size
        sequence.grid = Grid(size or (_GROWING_BLOCK if grows else whole), sequence.prompt_length)
        self._filler.check(sequence, "masked", ("cache", "canvas", "suffix"))

    def needs(self, sequence: SequenceState) -> Needs:
        # Pages are reserved even if nothing is cached, so that the KV cache's size also bounds a forward pass.
        canvas = _canvas_end(sequence) + len(sequence.sampling.suffix or ())
        return Needs(backlog=0, reserve=canvas, reusable=0, width=canvas)

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        block, cache = work.sequence.block, work.sequence.sampling.cache
        assert isinstance(block, OpenBlock)
        if cache is None or block.step > 0:
            return self._filler.fill(work, sampled)
        # In a shifted model, the row before the block predicts its first token. Only this pass has that row.
        advance = self._filler.fill(work, sampled, always=0 if self._shifted else None)
        # Attention does not depend on the order of its keys, so the two sides are stored end to end.
        after = range(block.end, len(work.span.tokens)) if cache == "dual" else ()
        return advance._replace(stored=[*range(block.start), *after])

    def canvas_span(
        self, sequence: SequenceState, canvas: Sequence[int | None]
    ) -> tuple[Span, int]:
        tokens = [*sequence.tokens, *self._filler.with_masks(canvas)]
        length, adapter = len(tokens), sequence.request.adapter
        span = Span(tokens, range(length), [length] * length, sequence.pages, 0, adapter=adapter)
        return span, sequence.prompt_length - self._shifted

    def _work(self, sequence: SequenceState, decision: Decision) -> StepWork:
        block, cache = self._filler.block_at(sequence, decision.rung), sequence.sampling.cache
        masks = [block.mask_id] * (_canvas_end(sequence) - block.end)
        suffix = sequence.sampling.suffix or ()
        canvas = [*sequence.tokens[: block.start], *block.tokens, *masks, *suffix]
        length = len(canvas)
        offsets = block.to_predict()
        positions = range(length)
        if cache and block.step > 0 and not (self._shifted and offsets[0] == 0):
            positions = range(block.start, block.end if cache == "dual" else length)
        tokens = canvas[positions.start : positions.stop]
        until, num_cached = [length] * len(tokens), length - len(tokens)
        adapter = sequence.request.adapter
        span = Span(tokens, positions, until, sequence.pages, num_cached, adapter=adapter)
        first_row = block.start - positions.start - self._shifted
        rows = [first_row + offset for offset in offsets]
        inputs = self._filler.sampler_input(sequence, block)
        return StepWork(sequence, span, rows, block.plan.rung, sampler_input=inputs)


def _canvas_end(sequence: SequenceState) -> int:
    """The canvas ends with the answer or, if `canvas` is set, that far from the open block's start."""
    if sequence.sampling.canvas is None:
        return sequence.max_length
    start = sequence.grid.block_start(len(sequence.tokens))
    return min(sequence.max_length, start + max(sequence.sampling.canvas, sequence.grid.size))
