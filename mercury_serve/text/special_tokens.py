"""The tags that mark reasoning and tool calls, and the escaping of special tokens that users type."""

import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


CALL = Tags("<tool_call>", "</tool_call>")
RESULT = Tags("<tool_response>", "</tool_response>")
THOUGHT = Tags("<think>", "</think>")


class SpecialTokenEscaper:
    """Carries the control tokens that users typed through a template, as unguessable stand-ins."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._nonce = secrets.token_hex(16)
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._typed = re.compile("|".join(map(re.escape, self._spellings)) or "(?!)")
        self._stand_in = re.compile(rf"{self._nonce}:(\d+);")

    def hide(self, value: Any) -> Any:
        """In every string of a JSON value."""
        if isinstance(value, str):
            return self._typed.sub(lambda m: f"{self._nonce}:{self._spellings.index(m[0])};", value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list) else value

    def is_in(self, text: str) -> bool:
        return self._nonce in text

    def reveal(self, text: str, must_break: Callable[[str], bool]) -> list[str]:
        """`text` as it was typed, cut inside each spelling that would else be read as one token."""
        pieces = [""]
        for index, part in enumerate(self._stand_in.split(text)):
            typed = self._spellings[int(part)] if index % 2 else part
            if index % 2 and must_break(typed):
                pieces[-1:] = pieces[-1] + typed[0], typed[1:]
            else:
                pieces[-1] += typed
        return pieces
