"""Applies a sequence's structured output `Constraint`, if it has one."""

from collections.abc import Sequence

from torch import Tensor

from mercury_engines.errors import RequestError
from mercury_engines.state.sequence import SequenceState


def allowed_next(sequence: SequenceState) -> Tensor | None:
    """Returns `[vocab]` booleans that are true for the tokens allowed next, or None if all are."""
    allowed = sequence.constraint.mask() if sequence.constraint else None
    if allowed is not None and not allowed.any():
        raise RequestError("no token can satisfy the request's constraint")
    return allowed


def feed_constraint(sequence: SequenceState, tokens: Sequence[int]) -> int:
    """Feeds the constraint tokens that were written in parallel. Returns how many pass before one fails."""
    if sequence.constraint is None:
        return len(tokens)
    for count, token in enumerate(tokens):
        if not sequence.constraint.allows(token):
            return count
        sequence.constraint.accept(token)
    return len(tokens)
