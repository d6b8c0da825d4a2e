"""Applies a sequence's structured output `Constraint`, if it has one."""

from collections.abc import Sequence

from torch import Tensor

from mercury_engines.errors import RequestError
from mercury_engines.hooks import Constraint
from mercury_engines.state.sequence import SequenceState


def allowed_next(sequence: SequenceState) -> Tensor | None:
    """Returns `[vocab]` booleans that are true for the tokens allowed next, or None if all are."""
    allowed = sequence.constraint.mask() if sequence.constraint else None
    if allowed is not None and not allowed.any():
        raise RequestError("no token can satisfy the request's constraint")
    return allowed


def feed_constraint(sequence: SequenceState, tokens: Sequence[int], by_mask: bool = False) -> int:
    """Feeds the constraint tokens that were written in parallel. Returns how many pass before one fails.

    With `by_mask`, only a token that could have been sampled passes.
    """
    if (constraint := sequence.constraint) is None:
        return len(tokens)
    for count, token in enumerate(tokens):
        if not (Constraint.allows(constraint, token) if by_mask else constraint.allows(token)):
            return count
        constraint.accept(token)
    return len(tokens)


def take_forced(sequence: SequenceState, written: Sequence[int], most: int) -> list[int]:
    """Feeds the constraint up to `most` tokens that it dictates after the answer and `written`."""
    tokens, constraint = list(written), sequence.constraint
    while constraint and len(tokens) < len(written) + most:
        has_ended = tokens and sequence.ends_with(
            tokens[-1], len(sequence.tokens) + len(tokens) - 1
        )
        if has_ended or not (forced := constraint.forced()):
            break
        constraint.accept(forced[0])
        tokens.append(forced[0])
    return tokens[len(written) :]
