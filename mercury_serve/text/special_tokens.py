"""Escapes the special tokens that users type."""

import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any


class SpecialTokenEscaper:
    """Replaces special tokens that users typed with unguessable placeholders while a template is rendered."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._nonce = secrets.token_hex(16)
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._typed = re.compile("|".join(map(re.escape, self._spellings)) or "(?!)")
        self._placeholder = re.compile(rf"{self._nonce}:(\d+);")

    def escape(self, value: Any) -> Any:
        """Escapes the special tokens in every string of a JSON value."""
        if isinstance(value, str):
            return self._typed.sub(lambda m: f"{self._nonce}:{self._spellings.index(m[0])};", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def is_in(self, text: str) -> bool:
        return self._nonce in text

    def unescape(self, text: str, must_split: Callable[[str], bool]) -> list[str]:
        """Restores what was typed, split inside each spelling that would otherwise be encoded as one token."""
        pieces = [""]
        for index, part in enumerate(self._placeholder.split(text)):
            typed = self._spellings[int(part)] if index % 2 else part
            if index % 2 and must_split(typed):
                pieces[-1:] = pieces[-1] + typed[0], typed[1:]
            else:
                pieces[-1] += typed
        return pieces
