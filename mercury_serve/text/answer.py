"""Turns final tokens into text, and is the one place that decides where an answer ends."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from mercury_engines.runtime.request import FinishReason

Decode = Callable[[Sequence[int]], str]

_INCOMPLETE = "\ufffd"  # What a decoder shows for a character whose last bytes are yet to come.
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Gives each token's text as soon as its characters are whole."""

    def __init__(self, decode: Decode, before: Sequence[int] = ()) -> None:
        self._decode = decode
        # A token's text depends on its neighbours, so a few earlier ones are decoded with it.
        self._window = list(before[-_CONTEXT_TOKENS:])
        self._settled = len(self._window)
        self._given = len(decode(self._window).rstrip(_INCOMPLETE))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        piece = text.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(piece)
        if piece and not text.endswith(_INCOMPLETE):
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._given = len(self._decode(self._window))
        return piece


@dataclass(frozen=True)
class EndRules:
    max_tokens: int
    stop_token_ids: Collection[int]
    stop_strings: Sequence[str]


def find_end(
    rules: EndRules, token: int, num_tokens: int, unsent: str
) -> tuple[int, FinishReason | None]:
    """How much of `unsent` may be sent now that `token` has arrived, and why the answer ends, if it does."""
    starts = [start for stop in rules.stop_strings if (start := unsent.find(stop)) >= 0]
    if starts:
        return min(starts), "stop"
    if token in rules.stop_token_ids:
        return len(unsent), "stop"
    if num_tokens >= rules.max_tokens:
        return len(unsent), "length"
    for start in range(len(unsent)):  # Hold back whatever may still become a stop string.
        if any(stop.startswith(unsent[start:]) for stop in rules.stop_strings):
            return start, None
    return len(unsent), None


class Answer:
    """Tokens are taken one by one, so the outcome does not depend on how steps grouped them."""

    def __init__(self, detokenizer: Detokenizer, rules: EndRules) -> None:
        self._detokenizer = detokenizer
        self._rules = rules
        self._unsent = ""
        self.num_tokens = 0
        """Tokens up to the end, the one that ended the answer included."""
        self.finish_reason: FinishReason | None = None

    def push(self, tokens: Sequence[int]) -> str:
        """The text that these tokens release."""
        released = ""
        for token in tokens:
            if self.finish_reason:
                break
            self.num_tokens += 1
            if token not in self._rules.stop_token_ids:
                self._unsent += self._detokenizer.push(token)
            cut, self.finish_reason = find_end(self._rules, token, self.num_tokens, self._unsent)
            released += self._unsent[:cut]
            self._unsent = self._unsent[cut:]
        return released
