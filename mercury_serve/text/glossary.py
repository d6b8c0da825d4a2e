"""Rewrites an answer's terms, wherever its steps happen to cut them."""

from collections.abc import Mapping
from dataclasses import dataclass

from mercury_serve.text.terms import CONTEXT, Terms, key_of


class Spellings:
    def __init__(self, spellings: Mapping[str, str]) -> None:
        """Of two terms that differ only in case, the later counts."""
        self.terms = Terms(spellings)
        self._by_key = {key_of(term): (term, spelling) for term, spelling in spellings.items()}

    def of(self, key: str, written: str) -> str:
        """A term listed in lower case passes on the capital with which it starts a sentence."""
        term, spelling = self._by_key[key]
        if term != spelling and term.islower() and spelling.islower() and written[0].isupper():
            return spelling[0].upper() + spelling[1:]
        return spelling


@dataclass
class Rewriter:
    """A copy goes on independently."""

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
        self._before, self.held = text[:safe][-CONTEXT:], text[safe:]
        return written + text[done:safe]
