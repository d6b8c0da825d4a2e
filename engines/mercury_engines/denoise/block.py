"""Fills masks in one open block at a time, behind which the cache is exact."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from mercury_engines.denoise.constraints import allowed_next, num_passing
from mercury_engines.denoise.filling import MaskFiller
from mercury_engines.denoise.method import Advance, FixedWidth, Needs, Work, context_span
from mercury_engines.denoise.open_block import OpenBlock
from mercury_engines.denoise.sampler import Rule, draw
from mercury_engines.errors import RequestError
from mercury_engines.runtime.grid import Grid
from mercury_engines.runtime.sequence import SequenceState


def block_needs(sequence: SequenceState) -> Needs:
    """A finished block is committed by the next step's pass, so one block's worth is no backlog."""
    grid, length = sequence.grid, len(sequence.tokens)
    start = grid.block_start(length)
    return Needs(max(0, start - grid.size - sequence.num_cached), length, min(start, length - 1))


class BlockDiffusion(FixedWidth):
    def __init__(self, filler: MaskFiller) -> None:
        self._filler = filler
        self._decoding = filler.decoding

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

    def update(self, work: Work, hidden: Tensor, logits: Iterable[Tensor]) -> Advance:
        sequence, block = work.sequence, work.sequence.block
        if not isinstance(block, OpenBlock):
            seed = self._seed(sequence, next(iter(logits)))
            # Without a seed the pass is repeated, so its last row must stay uncached.
            return Advance(seed, len(work.span.tokens) if seed else 0)
        return Advance(
            self._filler.fill(sequence, block, logits), block.start - sequence.num_cached
        )

    def _work(self, sequence: SequenceState, rung: str) -> Work:
        start = sequence.grid.block_start(len(sequence.tokens))
        if not isinstance(sequence.block, OpenBlock):
            if self._decoding.seed != "none" and start == len(sequence.tokens):
                return Work(
                    sequence, context_span(sequence, start), [sequence.num_uncached - 1], rung
                )
            sequence.block = self._filler.open(sequence, start, rung)
        block = sequence.block
        first_row = start - sequence.num_cached - self._decoding.shifted
        rows = [first_row + offset for offset in block.to_predict()]
        return Work(sequence, context_span(sequence, start, block.tokens), rows, block.plan.rung)

    def _seed(self, sequence: SequenceState, logits: Tensor) -> list[int]:
        rule = Rule.at(sequence.sampling, sequence.seed, len(sequence.tokens))
        if self._decoding.seed == "greedy":
            rule = replace(rule, temperature=0)
        tokens = draw(logits, [rule], allowed_next(sequence), banned=self._filler.mask_id).columns
        return tokens[: num_passing(sequence, tokens)]
