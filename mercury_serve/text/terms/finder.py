"""Finds listed terms in text that is still arriving, as whole words in any case or Unicode width."""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

LOOKBEHIND = 64
"""How many characters before the held text a search may look at."""

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "HANGUL")


class Found(NamedTuple):
    """A match, or the start of a possible one."""

    start: int
    end: int | None
    """None if only the text that follows can tell whether this is a match."""
    key: str = ""


def normalised(term: str) -> str:
    return " ".join("".join(map(_fold, term)).split())


class Terms:
    """A set of terms to search for. `final` tells a search that no more text will follow."""

    def __init__(self, terms: Iterable[str]) -> None:
        self._keys = sorted(set(map(normalised, terms)) - {""})
        self._initials = {key[0] for key in self._keys}

    def find(self, text: str, start: int, final: bool) -> Found | None:
        """Returns the leftmost match from `start`, and the longest of those that begin there."""
        for begin in range(start, len(text)) if self._keys else ():
            is_initial = _fold(text[begin])[:1] in self._initials
            may_begin = is_initial and not _is_inside_word(text, begin)
            if may_begin and (found := self._match(text, begin, final)):
                return found
        return None

    def _match(self, text: str, begin: int, final: bool) -> Found | None:
        key, best = "", None
        for end in range(begin + 1, len(text) + 1):
            folded = _fold(text[end - 1])
            if folded != " " or not key.endswith(" "):
                key += folded
            at = bisect_left(self._keys, key)
            if at == len(self._keys) or not self._keys[at].startswith(key):
                return best
            if folded and self._keys[at] == key and not _is_inside_word(text, end):
                best = Found(begin, end, key)
        return best if final else Found(begin, None)


@lru_cache(8192)
def _fold(character: str) -> str:
    if character.isspace():
        return " "
    is_invisible = unicodedata.category(character) == "Cf"
    return "" if is_invisible else unicodedata.normalize("NFKD", character).casefold()


def _is_inside_word(text: str, at: int) -> bool:
    """Whether `at` is inside a word. The letter of an escape, as in JSON's `\\n`, is not part of one."""
    return (
        0 < at < len(text)
        and _is_letter(text[at - 1])
        and _is_letter(text[at])
        and text[max(0, at - 2) : at] not in (r"\n", r"\t", r"\r")
    )


@lru_cache(8192)
def _is_letter(character: str) -> bool:
    """Scripts that put no spaces between words, or attach particles, do not count, so they match anywhere."""
    is_spaced = not unicodedata.name(character, "").startswith(_UNSPACED)
    return is_spaced and (unicodedata.category(character)[0] in "LMN" or character == "_")
