"""The `block` method of a model from `mercury convert`, whose block moves on as its first masks are filled.

All that is left of the first mask is causal, so it enters the KV cache at once and is never computed again. A
row predicts the next position. It sees the rows to its left, and to its right as far as the last token that
is filled in. Further masks would tell it nothing, so a narrower block changes no row.
"""

from collections.abc import Sequence

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.errors import RequestError
from mercury_engines.methods.block import BlockDiffusion
from mercury_engines.methods.method import Needs, StepResult
from mercury_engines.methods.open_block import OpenBlock
from mercury_engines.runner.work import StepWork
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sampling import STEP_WINDOW
from mercury_engines.state.grid import Grid
from mercury_engines.state.sequence import SequenceState


class SlidingBlockDiffusion(BlockDiffusion):
    """The block slides within runs of 32 positions, over which steps are planned and a resume is replayed."""

    def start(self, sequence: SequenceState) -> None:
        if (sequence.sampling.block_size or 0) > self.block_size:
            message = f"block_size must be at most {self.block_size}, as this model was trained"
            raise RequestError(message, "block_size")
        sequence.grid = Grid(STEP_WINDOW, sequence.prompt_length)
        self._filler.check(sequence, "block")

    def needs(self, sequence: SequenceState) -> Needs:
        length, size = len(sequence.tokens), self.block_size
        start = sequence.grid.block_start(length)
        return Needs(max(0, start - size - sequence.num_cached), length, start - 1, 2 * size)

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        sequence, span = work.sequence, work.span
        result = self._fill(work, sampled)
        # The row before the first mask is computed again, unless that mask's token has now been output.
        block, output = sequence.block, len(sequence.tokens) + len(result.tokens)
        first_mask = block.start + block.num_final if isinstance(block, OpenBlock) else output
        anchor = span.num_cached + work.logit_rows[0]
        is_causal = span.visible_until[work.logit_rows[0]] == anchor + 1
        end = min(
            anchor + 1 if is_causal else anchor, len(sequence.tokens), output - 1, first_mask - 1
        )
        return result._replace(num_committed=max(0, end - span.num_cached))

    def canvas_span(
        self, sequence: SequenceState, canvas: Sequence[int | None]
    ) -> tuple[Span, int]:
        tokens, adapter = (
            sequence.uncached + self._filler.with_masks(canvas),
            sequence.request.adapter,
        )
        span = Span.causal(tokens, sequence.pages, sequence.num_cached, adapter)
        return span, sequence.num_uncached - 1

    def _span(self, sequence: SequenceState, block: OpenBlock) -> tuple[Span, int]:
        offsets, cached = block.to_predict(), sequence.num_cached
        anchor, filled = block.start + offsets[0] - 1, block.start + block.filled_until
        end = max(block.start + offsets[-1], filled)
        tokens = [
            *sequence.tokens[cached : block.start],
            *block.tokens[max(0, cached - block.start) :],
        ]
        until = [at + 1 if at < anchor else max(at + 1, filled) for at in range(cached, end)]
        adapter = sequence.request.adapter
        span = Span(
            tokens[: end - cached], range(cached, end), until, sequence.pages, cached, None, adapter
        )
        return span, block.start - cached - 1
