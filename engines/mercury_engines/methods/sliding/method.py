"""The `block` method of a model from `mercury convert`, whose block moves on as its first masks are filled.

All that is left of the first mask is causal, so it enters the KV cache at once and is never computed again. A
row predicts the next position. It sees the rows to its left, and to its right as far as the last token that
is filled in. Further masks would tell it nothing, so a narrower block changes no row.
"""

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.errors import RequestError
from mercury_engines.hooks import Decision
from mercury_engines.methods.block import BlockDiffusion
from mercury_engines.methods.method import Needs, StepResult
from mercury_engines.methods.open_block import OpenBlock
from mercury_engines.methods.sliding.block import SlidingBlock
from mercury_engines.methods.sliding.filler import counts_steps
from mercury_engines.runner.work import StepWork
from mercury_engines.sample.constraints import take_forced
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sampling import STEP_WINDOW
from mercury_engines.state.grid import Grid
from mercury_engines.state.sequence import SequenceState

_WINDOW = 128
"""The block slides within runs of this many positions. Each ends with a short step, and is replayed whole."""


class SlidingBlockDiffusion(BlockDiffusion):
    """Block diffusion whose block starts at the first mask."""

    reads_canvas = False  # It was not trained on masks that are far apart.

    def start(self, sequence: SequenceState) -> None:
        sampling = sequence.sampling
        if (sampling.block_size or 0) > self.block_size:
            message = f"block_size must be at most {self.block_size}, as this model was trained"
            raise RequestError(message, "block_size")
        size = STEP_WINDOW if counts_steps(sampling, self._decoding) else _WINDOW
        sequence.grid = Grid(size, sequence.prompt_length)
        self._filler.check(sequence, "block")

    def needs(self, sequence: SequenceState) -> Needs:
        length, size, block = len(sequence.tokens), self.block_size, sequence.block
        start = sequence.grid.block_start(length) if self._filler.replays(sequence) else length
        # Tokens that wait to be confirmed enter the KV cache in the step that confirms them.
        written = block.start + block.first_mask if isinstance(block, SlidingBlock) else 0
        backlog = 0 if block else max(0, start - size - sequence.num_cached)
        return Needs(backlog, max(length, written), start - 1, 2 * size)

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        sequence, span, block = work.sequence, work.span, work.sequence.block
        assert isinstance(block, SlidingBlock)
        causal = block.start + block.causal_until
        result = self._fill(work, sampled)
        if self._follows_load(sequence, block.plan.rung):
            self._fill_rates.take_back(block.plan.rung, block.undone)
        # The row of the newest final token is computed again, since it predicts the next.
        final = min(block.start + block.num_final, len(sequence.tokens) + len(result.tokens))
        committed = max(0, min(causal, final - 1) - span.num_cached)
        if forced := self._jump_forward(sequence, result.tokens):
            sequence.block = None
            return StepResult(result.tokens + forced, committed)
        return result._replace(num_committed=committed)

    def _jump_forward(self, sequence: SequenceState, written: list[int]) -> list[int]:
        """No mask can foresee what a grammar dictates, so that is written without asking the model.

        Logprobs need the model, and must not change the answer, so only an exact answer takes this short cut.
        """
        may_jump = sequence.constraint and sequence.sampling.logprobs is None
        is_exact = may_jump and self._filler.is_exact(sequence)
        return take_forced(sequence, written, self.block_size) if is_exact else []

    def _width(self, sequence: SequenceState, block: OpenBlock, decision: Decision) -> int:
        whole = self._filler.width_of(sequence)
        follows_load = self._follows_load(sequence, decision.rung)
        return self._fill_rates.width(decision, whole, 0) if follows_load else whole

    def _span(self, sequence: SequenceState, block: OpenBlock) -> tuple[Span, int]:
        assert isinstance(block, SlidingBlock)
        cached = sequence.num_cached
        anchor, filled = block.start + block.first_mask - 1, block.start + block.filled_until
        end = max(block.start + block.to_predict()[-1], filled)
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
