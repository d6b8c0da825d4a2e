"""Turns final tokens into text, and is the one place that decides where an answer ends."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

from mercury_engines.state.request import FinishReason

Decode = Callable[[Sequence[int]], str]

_INCOMPLETE = "\ufffd"  # What a decoder shows for a character whose last bytes are yet to come.
_CONTEXT_TOKENS = 4
# Decoded text never holds half a surrogate pair, so those can stand for hidden tokens.
_FIRST_MARK = 0xD800


class Detokenizer:
    """Decodes incrementally, returning each token's text as soon as its characters are complete."""

    def __init__(self, decode: Decode, before: Sequence[int] = (), skip: int = 0) -> None:
        """`before` is the tokens that the text continues. The first `skip` characters are left out."""
        self._skip = skip
        self._decode = decode
        # A token's text depends on its neighbours, so a few earlier ones are decoded with it.
        self._window = list(before[-_CONTEXT_TOKENS:])
        self._settled = len(self._window)
        self._emitted = len(decode(self._window).rstrip(_INCOMPLETE))

    def push(self, token: int) -> str:
        self._window = [*self._window, token]  # A new list, which copies do not share.
        text = self._decode(self._window)
        piece = text.rstrip(_INCOMPLETE)[self._emitted :]
        self._emitted += len(piece)
        if piece and not text.endswith(_INCOMPLETE):
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._emitted = len(self._decode(self._window))
        piece, self._skip = piece[self._skip :], max(0, self._skip - len(piece))
        return piece


@dataclass(frozen=True)
class StopConditions:
    """The stop conditions of one request."""

    max_tokens: int
    stop_token_ids: Collection[int]
    stop_strings: Sequence[str]
    asked_token_ids: Collection[int] = ()
    """The request's own stop tokens. Unlike the model's, they apply only after `min_tokens`."""
    min_tokens: int = 0
    keeps_stop: bool = False
    hidden_tokens: Mapping[int, str] = field(default_factory=dict)
    """The spellings of the tokens that a stop string names, though an answer's text leaves them out."""
    call_openings: Sequence[str] = ()
    """Stop strings end prose, so they no longer apply once one of these has begun a tool call."""

    def ends_at(self, token: int, num_tokens: int) -> bool:
        is_asked = token in self.asked_token_ids and num_tokens > self.min_tokens
        return is_asked or token in self.stop_token_ids


def find_end(
    rules: StopConditions, token: int, num_tokens: int, unsent: str
) -> tuple[int, FinishReason | None]:
    """Returns how much of `unsent` may be sent now that `token` has arrived, and any finish reason."""
    is_last = rules.ends_at(token, num_tokens) or num_tokens >= rules.max_tokens
    openings = (at for opening in rules.call_openings if (at := unsent.find(opening)) >= 0)
    undecided = len(unsent) if is_last else safe_length(unsent, rules.call_openings)
    prose = unsent[: min(openings, default=undecided)]
    found = [(at, at + len(stop)) for stop in rules.stop_strings if (at := prose.find(stop)) >= 0]
    if found and num_tokens > rules.min_tokens:
        start, end = min(found)
        return end if rules.keeps_stop else start, "stop"
    if rules.ends_at(token, num_tokens):
        return len(unsent), "stop"
    if num_tokens >= rules.max_tokens:
        return len(unsent), "length"
    return safe_length(prose, rules.stop_strings), None


def safe_length(text: str, marks: Sequence[str]) -> int:
    """Returns the length of `text` without any ending that may still grow into one of `marks`."""
    for start in range(max(0, len(text) - max(map(len, marks), default=0)), len(text)):
        if any(mark != text[start:] and mark.startswith(text[start:]) for mark in marks):
            return start
    return len(text)


class Answer:
    """Detokenises and applies stop conditions token by token, so how steps grouped tokens does not matter."""

    def __init__(self, detokenizer: Detokenizer, rules: StopConditions) -> None:
        self._detokenizer = detokenizer
        self._marks = {token: chr(_FIRST_MARK + at) for at, token in enumerate(rules.hidden_tokens)}
        self._as_asked = {stop: stop for stop in rules.stop_strings}
        """Each stop string as it was given, by how it looks with or without the marks of hidden tokens."""
        for stop in rules.stop_strings:
            marked = stop
            for token, spelling in rules.hidden_tokens.items():
                marked = marked.replace(spelling, self._marks[token])
            self._as_asked[marked] = stop
        self._rules = replace(rules, stop_strings=tuple(self._as_asked))
        self._unsent = ""
        self.num_tokens = 0
        """The tokens taken so far, including the one that ended the answer."""
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None

    def push(self, tokens: Sequence[int]) -> list[str]:
        """Returns the text that each token releases. Tokens after the end of the answer are ignored."""
        pieces: list[str] = []
        for token in tokens:
            if self.finish_reason:
                break
            self.num_tokens += 1
            if not self._rules.ends_at(token, self.num_tokens):
                self._unsent += self._detokenizer.push(token) + self._marks.get(token, "")
            cut, self.finish_reason = find_end(self._rules, token, self.num_tokens, self._unsent)
            if self.finish_reason == "stop":
                found = (stop for stop in self._rules.stop_strings if stop in self._unsent)
                self.stop_string = self._as_asked.get(
                    min(found, key=self._unsent.index, default="")
                )
            elif any(opening in self._unsent for opening in self._rules.call_openings):
                self._rules = replace(self._rules, stop_strings=(), call_openings=())
                cut = len(self._unsent)
            piece, self._unsent = self._unsent[:cut], self._unsent[cut:]
            for mark in self._marks.values():
                piece = piece.replace(mark, "")
            pieces.append(piece)
        return pieces

    def copy(self) -> "Answer":
        twin = copy(self)
        twin._detokenizer = copy(self._detokenizer)
        return twin

    def preview(self, tokens: Sequence[int]) -> list[str]:
        """Returns the text that each of `tokens` would release if they came next, without taking them."""
        return self.copy().push(tokens)
