"""Where a token that is only nearly right is wrong: in numbers, and in code."""

import re
from collections.abc import Callable, Sequence
from functools import cache

_FENCE = re.compile(r"`{3,}|~{3,}")
_DIGIT_OR_TICK = re.compile(r"[\d`]")
_IN_NUMBER = re.compile(r"\d[.,:/-]?$")
_LEAD_TOKENS = 4096


class StrictText:
    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._spell = cache(lambda token: decode([token]))

    def after(self, lead: Sequence[int]) -> Callable[[Sequence[int], int], bool]:
        """The rule for an answer that goes on from the text of `lead`."""
        return _Rule(self._spell, lead[-_LEAD_TOKENS:])


class _Rule:
    """It is asked about every doubtful token, so it remembers where the last whole line left off."""

    def __init__(self, spell: Callable[[int], str], lead: Sequence[int]) -> None:
        self._spell, self._lead = spell, lead
        self._read: Sequence[int] | None = None
        self._fences, self._line = 0, ""

    def __call__(self, answer: Sequence[int], token: int) -> bool:
        if _DIGIT_OR_TICK.search(self._spell(token)):
            return True
        if self._read is None or answer[: len(self._read)] != self._read:
            self._read, self._fences, self._line = (
                answer[:0],
                0,
                "".join(map(self._spell, self._lead)),
            )
        pieces = list(map(self._spell, answer[len(self._read) :]))
        whole = max((at for at, piece in enumerate(pieces, 1) if "\n" in piece), default=0)
        lines, _, self._line = (self._line + "".join(pieces[:whole])).rpartition("\n")
        self._read = answer[: len(self._read) + whole]
        self._fences += len(_FENCE.findall(lines))
        line, fences = _FENCE.subn("", self._line + "".join(pieces[whole:]))
        is_quoted = (self._fences + fences) % 2 or line.count("`") % 2
        return bool(is_quoted or line.startswith(("   ", "\t")) or _IN_NUMBER.search(line[-2:]))
