"""Rewrites the glossary's terms in a streamed answer, even when a term is split between steps."""

from collections.abc import Mapping
from dataclasses import dataclass

from mercury_serve.text.terms.finder import LOOKBEHIND, Terms, normalised


class Spellings:
    """A glossary, from terms to their spellings. Of two terms that differ only in case, the later counts."""

    def __init__(self, spellings: Mapping[str, str]) -> None:
        self.terms = Terms(spellings)
        self._by_key = {normalised(term): (term, spelling) for term, spelling in spellings.items()}

    def of(self, key: str, written: str) -> str:
        """Returns the replacement for `written`. A lower-case entry keeps a sentence's first capital."""
        term, spelling = self._by_key[key]
        if term != spelling and term.islower() and spelling.islower() and written[0].isupper():
            return spelling[0].upper() + spelling[1:]
        return spelling


@dataclass
class GlossaryRewriter:
    """Applies a glossary to one stream, holding back what may become a term. A shallow copy is independent."""

    spellings: Spellings
    held: str = ""
    _before: str = ""

    def push(self, text: str, final: bool = False) -> str:
        text, done, written = self._before + self.held + text, len(self._before), ""
        while (found := self.spellings.terms.find(text, done, final)) and found.end:
            written += text[done : found.start]
            written += self.spellings.of(found.key, text[found.start : found.end])
            done = found.end
        safe = found.start if found else len(text)
        self._before, self.held = text[:safe][-LOOKBEHIND:], text[safe:]
        return written + text[done:safe]
