"""One sequence's share of a forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.sample.inputs import SamplerInput
from mercury_engines.state.sequence import SequenceState


class StepWork(NamedTuple):
    """A sequence's input to the forward pass, and how to sample from it."""

    sequence: SequenceState
    span: Span
    logit_rows: Sequence[int] = ()
    """The rows of the span that need logits."""
    rung: str | None = None
    """None for work that writes no token, which is not counted as a step."""
    passes: int = 1
    """The forward passes of the full model that this step takes, including any for drafting."""
    drafts: int | None = None
    """The number of draft tokens, or None if drafting was not tried."""
    sampler_input: SamplerInput | None = None
    """How to sample `logit_rows`. It is None for a method that reads their raw logits."""
    exact_drafts: int = 0
    """How many of the drafts, from the first, no rung may accept as near misses."""
    is_prefill: bool = False


def context_span(
    sequence: SequenceState, end: int, block: Sequence[int] = (), added: Tensor | None = None
) -> Span:
    """Returns a span of the uncached tokens before `end`, followed by `block`, which attends to all of itself.

    `added` is the block's self-conditioning input, `[len(block), hidden]`.
    """
    start, after = sequence.num_cached, end + len(block)
    until = [*map(sequence.grid.visible_until, range(start, end)), *[after] * len(block)]
    tokens, adapter = [*sequence.tokens[start:end], *block], sequence.request.adapter
    return Span(tokens, range(start, after), until, sequence.pages, start, added, adapter)


def prefill_work(sequence: SequenceState, size: int) -> StepWork:
    """Returns a prefill chunk of about `size` tokens, extended to all that its last token attends to."""
    end = sequence.grid.visible_until(sequence.num_cached + size - 1)
    return StepWork(sequence, context_span(sequence, end), is_prefill=True)
