"""Notices a JSON value that will not end. Lower rungs make them, and a cut one would not parse."""

from mercury_serve.protocol.generation import Grammar
from mercury_serve.text.parts import Splitter

_LOOP, _LONGEST_PERIOD = 48, 16  # Tokens that repeat, and in one repeat.
_LONG_VALUE = 32  # Tokens.
_LATE = 2 / 3  # Of the token limit.


class Runaways:
    """Follows an answer, and says what should be closed now."""

    def __init__(self, grammar: Grammar, max_tokens: int) -> None:
        self._splitter = Splitter(
            "reasoning" if grammar.in_reasoning else "start", grammar.has_calls, grammar.has_format
        )
        self._channels = ("arguments", "content") if grammar.is_json else ("arguments",)
        self._late = _LATE * max_tokens
        self._tokens: list[int] = []
        self._depths: list[int] = []
        self._open: list[tuple[str, int]] = []
        """Each open bracket or quote, and the token in which it stands."""
        self._escaped = False
        self._close_below: int | None = None
        self.is_out_of_room = False
        """The whole answer is being closed, for the sake of its limit."""

    @property
    def closers(self) -> list[str]:
        """The first of these that the grammar allows should come next."""
        if not self._open or not (self.is_out_of_room or self._close_below is not None):
            return []
        return ['"'] if self._open[-1][0] == '"' else ["]", "}", ","]

    def push(self, token: int, text: str) -> None:
        shallowest = len(self._open)
        for channel, part in self._splitter.push(text):
            for character in part if channel in self._channels else "":
                self._read(character)
                shallowest = min(shallowest, len(self._open))
        self._tokens.append(token)
        self._depths.append(shallowest)
        if self._close_below is None and self._open and self._is_looping():
            self._close_below = min(self._depths[-_LOOP:])
        elif self._close_below is not None and (shallowest < self._close_below or "," in text):
            self._close_below = None
        if len(self._tokens) >= self._late and not self.is_out_of_room:
            ages = (len(self._tokens) - at for mark, at in self._open if mark != "{")
            self.is_out_of_room = max(ages, default=0) >= _LONG_VALUE

    def _read(self, character: str) -> None:
        if self._open and self._open[-1][0] == '"':
            if character == '"' and not self._escaped:
                self._open.pop()
            self._escaped = character == "\\" and not self._escaped
        elif character in '"[{':
            self._open.append((character, len(self._tokens)))
        elif character in "]}":
            del self._open[-1:]

    def _is_looping(self) -> bool:
        recent = self._tokens[-_LOOP:]
        return len(recent) == _LOOP and any(
            recent[period:] == recent[:-period] for period in range(1, _LONGEST_PERIOD + 1)
        )
