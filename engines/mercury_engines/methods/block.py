"""The `block` method: fills in masks one block at a time, with an exact KV cache of the earlier blocks."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.errors import RequestError
from mercury_engines.hooks import Decision, SequenceView
from mercury_engines.methods.fill_rates import FillRates
from mercury_engines.methods.mask_filler import MaskFiller
from mercury_engines.methods.method import Diffusion, StepResult
from mercury_engines.methods.open_block import OpenBlock
from mercury_engines.runner.work import StepWork, context_span
from mercury_engines.sample.constraints import allowed_next, feed_constraint
from mercury_engines.sample.draw import GREEDY, RowSampling
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.sample.processors import processors_for
from mercury_engines.state.grid import Grid
from mercury_engines.state.sequence import SequenceState


class BlockDiffusion(Diffusion):
    """Block diffusion, as in SDAR and LLaDA2. Some families seed each block with an autoregressive token."""

    def __init__(self, filler: MaskFiller, routing_block: int = 0) -> None:
        self._routing_block = routing_block
        self._filler = filler
        self._decoding = filler.decoding
        self.block_size = filler.block_size
        self._fill_rates = FillRates()

    def start(self, sequence: SequenceState) -> None:
        decoding = self._decoding
        size = sequence.sampling.block_size or decoding.block_size or 1
        if size == 1 and decoding.seed != "none":
            message = "block_size must be 2 or more: this model seeds each block's first token"
            raise RequestError(message, "block_size")
        if self._routing_block not in (0, size):
            message = (
                f"block_size must be {self._routing_block}: this model routes each block as one"
            )
            raise RequestError(message, "block_size")
        origin = sequence.prompt_length if decoding.blocks_from_prompt else 0
        sequence.grid = Grid(size, origin, decoding.causal_context, bool(self._routing_block))
        self._filler.check(sequence, "block")

    def view(self, sequence: SequenceState) -> SequenceView:
        return sequence.view(prices_drafts=True)

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        sequence, block = work.sequence, work.sequence.block
        if isinstance(block, OpenBlock):
            advance = self._fill(work, sampled)
            return advance._replace(num_committed=block.start - sequence.num_cached)
        end = len(sequence.tokens)
        seed = [sample.token for sample in sampled.take(1, allowed_next(sequence))]
        if sampled.logprobs:
            sequence.logprobs[end] = sampled.logprobs[0].of(seed[0])
        # If the constraint rejects the seed, the pass is repeated, so its last row must stay uncached.
        is_allowed = feed_constraint(sequence, seed)
        return StepResult(seed, len(work.span.tokens)) if is_allowed else StepResult([])

    def canvas_span(
        self, sequence: SequenceState, canvas: Sequence[int | None]
    ) -> tuple[Span, int]:
        grid = sequence.grid
        start = max(0, grid.block_start(len(sequence.tokens)))
        blocks = [*sequence.tokens[start:], *self._filler.with_masks(canvas)]
        blocks += blocks[-1:] * (-len(blocks) % grid.size)
        span = context_span(sequence, start, blocks)
        ends = [grid.block_start(start + at) + grid.size for at in range(len(blocks))]
        span = replace(span, visible_until=[*span.visible_until[: -len(blocks)], *ends])
        return span, sequence.num_uncached - self._decoding.shifted

    def _work(self, sequence: SequenceState, decision: Decision) -> StepWork:
        start = sequence.grid.block_start(len(sequence.tokens))
        if self._decoding.seed != "none" and not sequence.block and start == len(sequence.tokens):
            return self._seed_work(sequence, decision.rung)
        block = self._filler.block_at(sequence, decision.rung)
        block.width = self._width(sequence, block, decision)
        span, first_row = self._span(sequence, block)
        rows = [first_row + offset for offset in block.to_predict()]
        inputs = self._filler.sampler_input(sequence, block)
        return StepWork(sequence, span, rows, block.plan.rung, 1, max(0, len(rows) - 1), inputs)

    def _width(self, sequence: SequenceState, block: OpenBlock, decision: Decision) -> int | None:
        needs_whole = self._routing_block or block.plan.editing_threshold is not None
        if (
            not self._follows_load(sequence, decision.rung)
            or needs_whole
            or self._decoding.indel_ids
        ):
            return None
        # The block is computed from its start, and is not yet in the KV cache.
        return self._fill_rates.width(
            decision, sequence.grid.size, min(block.masked, default=0) + 1
        )

    def _follows_load(self, sequence: SequenceState, rung: str) -> bool:
        """A width that would change the answer follows the load only in a request that load has lowered."""
        return rung != sequence.rung or self._filler.is_exact(sequence)

    def _span(self, sequence: SequenceState, block: OpenBlock) -> tuple[Span, int]:
        """Lays out the block as far as it is predicted or filled, and returns the row of its first position."""
        end = max(block.to_predict()[-1] + 1, block.filled_until) if block.width else None
        span = context_span(sequence, block.start, block.tokens[:end])
        return span, block.start - sequence.num_cached - self._decoding.shifted

    def _fill(self, work: StepWork, sampled: SamplerOutput) -> StepResult:
        block = work.sequence.block
        assert isinstance(block, OpenBlock)
        if not self._follows_load(work.sequence, block.plan.rung):
            return self._filler.fill(work, sampled)
        rung, predicted = block.plan.rung, [at for at in block.to_predict() if at in block.masked]
        result = self._filler.fill(work, sampled)
        self._fill_rates.observe(rung, predicted, block.masked)
        return result

    def _seed_work(self, sequence: SequenceState, rung: str) -> StepWork:
        """Returns an autoregressive step that samples the next block's first token."""
        end = len(sequence.tokens)
        greedy = self._decoding.seed == "greedy"
        inputs = SamplerInput(
            [GREEDY if greedy else RowSampling.at(sequence.sampling, sequence.seed, end)],
            self._filler.mask_id,
            logprobs=sequence.sampling.logprobs,
            processors=processors_for(sequence, end, (), [end]),
        )
        span = context_span(sequence, end)
        return StepWork(sequence, span, [sequence.num_uncached - 1], rung, sampler_input=inputs)
