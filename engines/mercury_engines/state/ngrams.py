"""N-gram lookup: guesses the next token from earlier occurrences of the same tokens in a request's text."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from mercury_engines.models.denoiser import MAX_MATCH


class Hint(NamedTuple):
    """A guess at the next token, which the denoiser takes as an input."""

    token: int
    match: int
    """How many tokens matched. With 0 there is no guess, and `token` is the last one seen."""


class NgramIndex:
    """Maps each n-gram of an append-only text to the token that last followed it."""

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}
        self._recent: tuple[int, ...] = ()
        self.length = 0
        self.history = array("i")
        """Every token in the order that it was indexed, for a GPU to search as `hint` does.

        A rewind adds a -1 and then the tokens that the text continues from, each as `-2 - token`, since they
        are only context.
        """

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for start in range(len(self._recent)):
                self._follower[self._recent[start:]] = token
            self._recent = (*self._recent, token)[-MAX_MATCH:]
        self.history.extend(tokens)
        self.length += len(tokens)

    def rewind(self, tokens: Sequence[int], length: int) -> None:
        """Goes back to `tokens[:length]`. What it learnt from the rest remains, as guesses."""
        if length < self.length:
            self._recent, self.length = tuple(tokens[max(0, length - MAX_MATCH) : length]), length
            self.history.extend([-1, *(-2 - token for token in self._recent)])

    def ending(self, drafts: Sequence[int]) -> tuple[int, ...]:
        return (*self._recent, *drafts)[-MAX_MATCH:]

    def hint(self, drafts: Sequence[int] = ()) -> Hint:
        """Returns the token that last followed the longest known suffix of the text plus `drafts`."""
        ending = self.ending(drafts)
        for start in range(len(ending)):
            if (token := self._follower.get(ending[start:])) is not None:
                return Hint(token, len(ending) - start)
        return Hint(ending[-1], 0)

    def seed(self, count: int, drafts: Sequence[int] = ()) -> list[Hint]:
        """Returns the next `count` guesses, each of which assumes that the earlier ones are right."""
        hints: list[Hint] = []
        for _ in range(count):
            hints.append(self.hint([*drafts, *(hint.token for hint in hints)]))
        return hints
