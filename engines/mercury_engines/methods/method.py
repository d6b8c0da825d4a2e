"""The interface between the step loop and a decoding method."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.hooks import Decision, SequenceView
from mercury_engines.runner.work import StepWork
from mercury_engines.sample.outputs import SamplerOutput
from mercury_engines.state.sequence import SequenceState


class Needs(NamedTuple):
    """What the scheduler must provide before a sequence's next step."""

    backlog: int
    """Uncached tokens, beyond those of an ordinary step, that must be prefilled first."""
    reserve: int
    """How many tokens to hold KV cache pages for."""
    reusable: int
    """How many leading tokens may come from the prefix cache."""
    width: int
    """The most positions in an ordinary step."""


class StepResult(NamedTuple):
    """What a method concludes from one step of one sequence."""

    tokens: list[int]
    """Tokens that are now final."""
    num_committed: int = 0
    """How many of the span's first rows have final keys and values."""
    unsettled: Sequence[int] = ()
    """Provisional tokens that follow `tokens`, for display only. Any of them may still change."""
    masks: Collection[int] = ()
    """The indices in `unsettled` of the positions that are still masks, and hold only a guess."""
    stored: Sequence[int] = ()
    """Rows to store as an approximate KV cache instead of committing. They are never shared, and may change."""

    @property
    def kept_rows(self) -> Sequence[int]:
        return self.stored or range(self.num_committed)


class Method(Protocol):
    """A decoding algorithm. It lays out each sequence's input to a step, and interprets the result."""

    block_size: int
    """The number of positions in one sequence's usual step."""
    has_ladder: bool
    """Whether it has any rung below `high`."""
    reads_canvas: bool = False
    """Whether a probe reads the masks of a canvas. Otherwise it reads its prompt from left to right."""

    def start(self, sequence: SequenceState) -> None:
        """Rejects settings that this method cannot honour, and sets the sequence's grid and rung."""

    def needs(self, sequence: SequenceState) -> Needs: ...

    def view(self, sequence: SequenceState) -> SequenceView | None:
        """Returns what the policy is told of a sequence, or None if the policy has no say in its step."""
        return sequence.view()

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[StepWork]:
        """Lays out each sequence's uncached tokens and its open block for the next forward pass."""

    def update(self, work: StepWork, hidden: Tensor, sampled: SamplerOutput) -> StepResult:
        """Advances the open block. `hidden` is `[logit_rows, hidden]`."""

    def release(self, sequence: SequenceState) -> None:
        """Called whenever a sequence leaves the batch, whether it ended, was cancelled or was preempted."""
        return


MethodOf = Callable[[SequenceState], Method]


class Diffusion(Method):
    """The base of the methods that denoise a block over several steps."""

    has_ladder = reads_canvas = True

    def needs(self, sequence: SequenceState) -> Needs:
        """The next step's pass commits a finished block, so one block's worth of tokens is not backlog."""
        grid, length = sequence.grid, len(sequence.tokens)
        start = grid.block_start(length)
        backlog = max(0, start - grid.size - sequence.num_cached)
        return Needs(backlog, length, min(start, length - 1), 2 * grid.size)

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[StepWork]:
        return list(map(self._work, sequences, decisions))

    @abstractmethod
    def canvas_span(
        self, sequence: SequenceState, canvas: Sequence[int | None]
    ) -> tuple[Span, int]:
        """Lays out a probe's canvas after the prompt. Also returns the row that predicts its first token."""

    @abstractmethod
    def _work(self, sequence: SequenceState, decision: Decision) -> StepWork:
        """Lays out one sequence's step. A block that was opened at another rung continues at the decision's."""
