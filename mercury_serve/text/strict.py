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
        lead = lead[-_LEAD_TOKENS:]

        def is_strict(answer: Sequence[int], token: int) -> bool:
            if _DIGIT_OR_TICK.search(self._spell(token)):
                return True
            text = "".join(map(self._spell, [*lead, *answer]))
            line = _FENCE.sub("", text.rpartition("\n")[2])
            is_quoted = len(_FENCE.findall(text)) % 2 or line.count("`") % 2
            return bool(is_quoted or line.startswith(("   ", "\t")) or _IN_NUMBER.search(line[-2:]))

        return is_strict
