"""Splits a chat answer, as it arrives, into reasoning, content and tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mercury_serve.text.answer import safe_length
from mercury_serve.text.chat.formats import HERMES, ChatFormat
from mercury_serve.text.grammar.gemma_arguments import Translator

Channel = Literal["reasoning", "content", "name", "arguments"]


class Part(NamedTuple):
    """A piece of an answer. `name` starts a tool call, and `arguments` continues it."""

    channel: Channel
    text: str


@dataclass
class OutputParser:
    """A streaming reasoning and tool-call parser. The grammar keeps calls valid. A copy is independent."""

    state: Literal["start", "reasoning", "content", "head", "arguments"]
    functions: Sequence[str] = ()
    """The names of the tools that the model was offered."""
    calls_come_first: bool = False
    form: ChatFormat = HERMES
    held: str = ""
    _skips_space: bool = False
    _depth: int = 0
    _in_string: bool = False
    _escaped: bool = False
    _translator: Translator = field(default_factory=Translator)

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
        think, call, label = self.form.think, self.form.call, self.form.think_label
        match self.state:
            case "start":
                opening, whole = self.held.lstrip(), think.open + label
                if opening != whole and whole.startswith(opening) and not final:
                    return []
                if opening.startswith(think.open):
                    self.held = opening.removeprefix(think.open).removeprefix(label)
                    self.state, self._skips_space = "reasoning", True
                else:
                    self.state = "content"
                return []
            case "reasoning":
                text, closed = self._take_until(think.close, final)
                if closed:
                    self.state, self._skips_space = "content", True
                return [Part("reasoning", text)]
            case "content" if self.functions and (self.calls_come_first or not call.open):
                openings = (
                    (call.open,) if call.open else tuple(map(self.form.head_of, self.functions))
                )
                if self.held.startswith(openings):
                    self.state = "head"
                elif final or not any(each.startswith(self.held) for each in openings):
                    self.functions = ()
                    return self._read(final)
                return []
            case "content" if self.functions:
                text, opened = self._take_until(call.open, final)
                self.state = "head" if opened else "content"
                return [Part("content", text)]
            case "content":
                text, self.held = self.held, ""
                return [Part("content", text)]
            case "head":
                before, after = map(re.escape, self.form.head.split("NAME"))
                if not (head := re.search(rf"{before}([\w.:-]+){after}\s*(?=\{{)", self.held)):
                    return []
                self.state, self.held = "arguments", self.held[head.end() :]
                return [Part("name", head[1])]
        if self.form.quote is None:
            return [Part("arguments", self._take_object())]
        text, self.held, self._translator = self._translator.translate(self.held, self.form.quote)
        self.state = "arguments" if self._translator.open_brackets else "head"
        return [Part("arguments", text)]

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
