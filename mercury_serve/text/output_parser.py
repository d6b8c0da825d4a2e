"""Splits a chat answer, as it arrives, into reasoning, content and tool calls."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mercury_serve.text.answer import safe_length
from mercury_serve.text.special_tokens import CALL, THINK_TAGS

Channel = Literal["reasoning", "content", "name", "arguments"]

_HEAD = re.compile(r'\{"name": "([^"]+)", "arguments": \s*(?=\{)')


class Part(NamedTuple):
    """A piece of an answer. `name` starts a tool call, and `arguments` continues it."""

    channel: Channel
    text: str


@dataclass
class OutputParser:
    """A streaming reasoning and tool-call parser. The grammar keeps calls valid. A copy is independent."""

    state: Literal["start", "reasoning", "content", "head", "arguments"]
    finds_calls: bool = False
    calls_come_first: bool = False
    held: str = ""
    _skips_space: bool = False
    _depth: int = 0
    _in_string: bool = False
    _escaped: bool = False

    def push(self, text: str, final: bool = False) -> list[Part]:
        self.held += text
        parts: list[Part] = []
        while True:
            if self._skips_space:
                self.held = self.held.lstrip("\n")
                self._skips_space = not self.held
            state = self.state
            parts += (part for part in self._read(final) if part.text)
            if self.state == state:
                return parts

    def _read(self, final: bool) -> list[Part]:
        match self.state:
            case "start":
                opening = self.held.lstrip()
                if opening.startswith(THINK_TAGS.open):
                    self.held = opening.removeprefix(THINK_TAGS.open)
                    self.state, self._skips_space = "reasoning", True
                elif final or not THINK_TAGS.open.startswith(opening):
                    self.state = "content"
                return []
            case "reasoning":
                text, closed = self._take_until(THINK_TAGS.close, final)
                if closed:
                    self.state, self._skips_space = "content", True
                return [Part("reasoning", text)]
            case "content" if self.finds_calls and self.calls_come_first:
                if self.held.startswith(CALL.open):
                    self.state = "head"
                elif final or not CALL.open.startswith(self.held):
                    self.finds_calls = False
                    return self._read(final)
                return []
            case "content" if self.finds_calls:
                text, opened = self._take_until(CALL.open, final)
                self.state = "head" if opened else "content"
                return [Part("content", text)]
            case "content":
                text, self.held = self.held, ""
                return [Part("content", text)]
            case "head":
                if not (head := _HEAD.search(self.held)):
                    return []
                self.state, self.held = "arguments", self.held[head.end() :]
                return [Part("name", head[1])]
        return [Part("arguments", self._take_object())]

    def _take_until(self, tag: str, final: bool) -> tuple[str, bool]:
        """Returns the text before `tag`, less the white space next to the tag, and whether it was found."""
        text, found, self.held = self.held.partition(tag)
        if found or final:
            return text.rstrip() if found else text, bool(found)
        safe = len(text[: safe_length(text, [tag])].rstrip())
        self.held = text[safe:]
        return text[:safe], False

    def _take_object(self) -> str:
        taken = 0
        for character in self.held:
            taken += 1
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                continue
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if not self._depth:
                self.state = "head"
                break
        text, self.held = self.held[:taken], self.held[taken:]
        return text
