"""Escapes the special tokens that users type."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any


def markers_in(text: str, added: Iterable[str]) -> set[str]:
    """Returns the added tokens in `text`, less the words and the white space that some vocabularies add."""
    return {each for each in added if each in text and each.strip() and not each.strip().isalnum()}


@lru_cache
def any_of(spellings: frozenset[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class SpecialTokenEscaper:
    """Replaces special tokens that users typed with unguessable placeholders while a template is rendered."""

    def __init__(self) -> None:
        self._nonce = secrets.token_hex(16)
        self._numbers: dict[str, int] = {}

    def escape(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Escapes `tokens` in every string of a JSON value."""
        if isinstance(value, str):
            return tokens.sub(self._placeholder, value)
        if isinstance(value, Mapping):
            return {self.escape(k, tokens): self.escape(item, tokens) for k, item in value.items()}
        return [self.escape(item, tokens) for item in value] if isinstance(value, list) else value

    def _placeholder(self, typed: re.Match[str]) -> str:
        number = self._numbers.setdefault(typed[0], len(self._numbers))
        return f"{self._nonce}:{number};"

    def is_in(self, text: str) -> bool:
        return self._nonce in text

    def unescape(self, text: str, must_split: Callable[[str], bool]) -> list[str]:
        """Restores what was typed, split inside each spelling that would otherwise be encoded as one token."""
        first, *parts = re.split(rf"{self._nonce}:(\d+);", text)
        spellings, pieces = list(self._numbers), [[first]]
        for number, after in zip(parts[::2], parts[1::2], strict=True):
            typed = spellings[int(number)]
            if must_split(typed):
                pieces[-1].append(typed[0])
                pieces.append([typed[1:], after])
            else:
                pieces[-1] += typed, after
        return list(map("".join, pieces))
