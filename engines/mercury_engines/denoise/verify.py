"""Draft a block, then keep what the model agrees with: the model's own answer in fewer passes."""

from collections.abc import Sequence

from torch import Tensor

from mercury_engines.backends.base import Span
from mercury_engines.denoise.drafter import Drafter
from mercury_engines.denoise.method import Advance, Work
from mercury_engines.denoise.sampler import Rule, draw
from mercury_engines.errors import RequestError
from mercury_engines.hooks import Decision
from mercury_engines.runtime.sequence import SequenceState


class Verify:
    """Without a drafter every width is 0, and this is plain autoregressive decoding."""

    def __init__(self, drafter: Drafter | None) -> None:
        self._drafter = drafter

    def max_width(self, sequence: SequenceState) -> int:
        if self._drafter is None or sequence.last_hidden is None:
            return 0
        asked = sequence.sampling.block_size or self._drafter.block_size
        return min(asked, self._drafter.block_size, sequence.num_remaining - 1)

    def open_blocks(
        self, sequences: Sequence[SequenceState], decisions: Sequence[Decision]
    ) -> list[Work]:
        blocks = (
            self._drafter.draft(sequences, decisions) if self._drafter else [[] for _ in sequences]
        )
        return [
            Work(
                s,
                Span.causal(s.uncached + drafts, s.pages, s.num_cached),
                1 + len(drafts),
                decision,
            )
            for s, drafts, decision in zip(sequences, blocks, decisions, strict=True)
        ]

    def update(self, work: Work, hidden: Tensor, logits: Tensor) -> Advance:
        sequence = work.sequence
        known = len(work.span.tokens) - work.num_read
        drafts = work.span.tokens[known + 1 :]
        tokens: list[int] = []
        for row, draft in enumerate([*drafts, None]):
            tokens.append(_draw_next(sequence, logits[row : row + 1], len(sequence.tokens) + row))
            if tokens[-1] != draft or sequence.stops_at(tokens[-1]):
                break
        if sequence.constraint and (reopened := min(sequence.constraint.reopen(), len(tokens))):
            sequence.constraint.rollback(reopened)
            del tokens[-reopened:]
        if tokens:
            sequence.last_hidden = hidden[len(tokens) - 1].clone()
        # The newest token has not been through the model yet: it leads the next span.
        return Advance(tokens, known + len(tokens), drafts[len(tokens) :])


def _draw_next(sequence: SequenceState, logits: Tensor, position: int) -> int:
    rule = Rule.at(sequence.sampling, sequence.seed, position)
    if sequence.constraint is None:
        return draw(logits, [rule]).columns[0]
    allowed = sequence.constraint.mask()
    if allowed is not None and not allowed.any():
        raise RequestError("no token can satisfy the request's constraint")
    token = draw(logits, [rule], allowed).columns[0]
    sequence.constraint.accept(token)
    return token
