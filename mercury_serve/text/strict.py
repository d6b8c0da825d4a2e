"""Finds the places where a lower rung must not accept a token that is only nearly right: numbers and code."""

import re
from collections.abc import Callable, Sequence
from functools import cache

_FENCE = re.compile(r"`{3,}|~{3,}")
_DIGIT_OR_TICK = re.compile(r"[\d`]")
_IN_NUMBER = re.compile(r"\d[.,:/-]?$")
_LEAD_TOKENS = 4096


class StrictText:
    """Makes the rule that says, given an answer so far and its next token, whether that token must be exact."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._token_text = cache(lambda token: decode([token]))

    def after(self, lead: Sequence[int]) -> Callable[[Sequence[int], int], bool]:
        """Returns the rule for an answer that continues the tokens of `lead`."""
        return _Rule(self._token_text, lead[-_LEAD_TOKENS:])


class _Rule:
    """The rule runs for every doubtful token, so it caches its state as of the last complete line."""

    def __init__(self, token_text: Callable[[int], str], lead: Sequence[int]) -> None:
        self._token_text, self._lead = token_text, lead
        self._scanned: Sequence[int] | None = None
        self._fences, self._line = 0, ""

    def __call__(self, answer: Sequence[int], token: int) -> bool:
        if _DIGIT_OR_TICK.search(self._token_text(token)):
            return True
        if self._scanned is None or answer[: len(self._scanned)] != self._scanned:
            self._scanned, self._fences = answer[:0], 0
            self._line = "".join(map(self._token_text, self._lead))
        pieces = list(map(self._token_text, answer[len(self._scanned) :]))
        whole = max((at for at, piece in enumerate(pieces, 1) if "\n" in piece), default=0)
        lines, _, self._line = (self._line + "".join(pieces[:whole])).rpartition("\n")
        self._scanned = answer[: len(self._scanned) + whole]
        self._fences += len(_FENCE.findall(lines))
        line, fences = _FENCE.subn("", self._line + "".join(pieces[whole:]))
        is_quoted = (self._fences + fences) % 2 or line.count("`") % 2
        return bool(is_quoted or line.startswith(("   ", "\t")) or _IN_NUMBER.search(line[-2:]))
