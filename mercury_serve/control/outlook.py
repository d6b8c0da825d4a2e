"""The tokens and the time that requests have left, as arrays of `[requests]`."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from mercury_serve.control.deadline_state import DeadlineState
from mercury_serve.control.lengths import AnswerLengths, Floats

# An answer of unknown length may end at any token, so it must be back on its TPOT within this many.
_TPOT_TOKENS = 8.0
_NEVER = 1e9  # In seconds. It stands for infinity, which cannot be multiplied by zero.
_COLUMNS = attrgetter("deadline", "tpot", "lead", "generated", "max_tokens", "has_known_length")


class Outlook:
    """Turns a TPOT objective into a deadline for the rest of the answer, so that one rule serves both."""

    def __init__(self, states: Sequence[DeadlineState], lengths: AnswerLengths) -> None:
        self._lengths = lengths
        table = np.array(list(map(_COLUMNS, states))).T
        self.deadline, self._tpot, self._lead, self.generated, self._limit, self._is_known = table

    def tokens_left(self, quantile: Floats | float, stretch: Floats | None = None) -> Floats:
        """Plans for a quantile of the lengths. With `stretch`, `[rungs]`, returns `[requests, rungs]`."""
        room = self._limit - self.generated
        guess = self._lengths.quantile(self.generated, quantile) - self.generated
        guess = np.where(self._is_known, _NEVER, guess)
        if stretch is not None:
            guess, room = guess[:, None] * stretch, room[:, None]
        tokens: Floats = np.maximum(1.0, np.minimum(room, guess))
        return tokens

    def seconds_left(self, tokens: Floats, now: float) -> Floats:
        """Returns the time in which each request must write `tokens` more."""
        span = np.where(self._is_known, tokens, np.minimum(tokens, _TPOT_TOKENS))
        paced = tokens * (np.minimum(self._tpot, _NEVER) + self._lead / span)
        seconds: Floats = np.minimum(self.deadline - now, paced)
        return seconds
