"""Blocks text that contains a listed word, matches a pattern, or is refused by the operator's hook."""

import pkgutil
import re
import runpy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import regex

from mercury_engines import MercuryError
from mercury_serve.protocol.access import FilterSettings
from mercury_serve.text.terms.finder import LOOKBEHIND, Found, Terms

Place = Literal["input", "output", "draft"]
Hook = Callable[[str, Place], object]

_PATTERN_SECONDS = 1.0
_UP_TO_LAST_SENTENCE = re.compile(r"(?s).*(?:[.!?]\s|[\n\u3002\uff01\uff1f])")


class ContentFilter:
    """The operator's words, patterns and hook, which all requests share."""

    def __init__(self, settings: FilterSettings) -> None:
        self._terms = Terms(settings.words)
        self._patterns = [regex.compile(pattern) for pattern in settings.patterns]
        self.hook = _load_hook(settings.hook) if settings.hook else None

    def refuses(self, texts: Iterable[str]) -> bool:
        return any(
            self.find(text, 0, final=True) or (self.hook and self.hook(text, "input"))
            for text in filter(None, texts)
        )

    def find(self, text: str, start: int, final: bool) -> Found | None:
        """Returns where the text stops being safe. The result has an `end` only if a match is certain."""
        finds = [self._terms.find(text, start, final)]
        finds += (_search(pattern, text, start, final) for pattern in self._patterns)
        found = [each for each in finds if each]
        end = max((each.end or 0 for each in found), default=0)
        return Found(min(each.start for each in found), end or None) if found else None


@dataclass
class StreamFilter:
    """Filters one stream, holding back text that may yet be refused. A shallow copy is independent."""

    rules: ContentFilter
    tripped: bool = False
    _text: str = ""
    _cleared: int = 0
    """How much of the text has passed the words and patterns. The hook may still refuse it."""
    _sent: int = 0

    @property
    def held(self) -> str:
        return self._text[self._sent :]

    def push(self, text: str, final: bool = False, place: Place = "output") -> str:
        self._text += text
        origin = max(0, self._cleared - LOOKBEHIND)
        found = self.rules.find(self._text[origin:], self._cleared - origin, final)
        end = self._cleared = origin + found.start if found else len(self._text)
        self.tripped = bool(found and found.end)
        if self.rules.hook:
            if not final and place == "output":
                sentences = _UP_TO_LAST_SENTENCE.match(self._text, self._sent, end)
                end = sentences.end() if sentences else self._sent
            if end > self._sent and self.rules.hook(self._text[:end], place):
                self.tripped, end = True, self._sent
        released, self._sent = self._text[self._sent : end], end
        return released


def _search(pattern: "regex.Pattern[str]", text: str, start: int, final: bool) -> Found | None:
    try:
        match = pattern.search(
            text, start, partial=not final, concurrent=True, timeout=_PATTERN_SECONDS
        )
    except TimeoutError:  # Text that cannot be checked does not pass.
        return Found(start, len(text))
    if match is None or match.start() == len(text):
        return None
    if final or not (match.partial or match.end() == len(text)):
        return Found(match.start(), max(1, match.end()))
    # More text may undo a match that reaches the end, and such a match hides an earlier partial one.
    earlier = None if match.partial else _search(pattern, text[: match.start()], start, final)
    return Found((earlier.start if earlier else match.start()), None)


def _load_hook(name: str) -> Hook:
    path, _, function = name.rpartition(":")
    is_file = path.endswith(".py")
    try:
        hook: Hook = runpy.run_path(path)[function] if is_file else pkgutil.resolve_name(name)
    except Exception as error:  # It is the operator's code, and may raise anything.
        raise MercuryError(f"cannot load the content filter's hook {name}: {error!r}") from error
    if not callable(hook):
        raise MercuryError(f"the content filter's hook {name} is not a function")
    return hook
