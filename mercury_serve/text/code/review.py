"""Holds code back until it parses, and sends a span that does not back to be denoised again."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from mercury_serve.protocol.replica import CodeReport, CodeTask
from mercury_serve.text.answer import Answer
from mercury_serve.text.code.names import unknown_names
from mercury_serve.text.code.reading import Reading, is_valid

_TRIES, _TRIES_IN_ALL = 4, 16  # For one span, and for an answer.
_MOST_HELD_LINES = 24


class _Held(NamedTuple):
    text: str
    answer: Answer
    """As it was before this token."""


class _Attempt(NamedTuple):
    tokens: list[int]
    held: list[_Held]
    answer: Answer


class Review:
    """Tokens are taken one by one, so the outcome does not depend on how steps grouped them."""

    def __init__(
        self, task: CodeTask, answer: Answer, has_time: Callable[[int], bool], num_sent: int = 0
    ) -> None:
        """`has_time` says whether the deadline leaves room to write so many tokens again.

        The first `num_sent` tokens have reached the caller by another replica, and cannot be taken back.
        """
        self._num_sent = num_sent
        self.answer = answer
        self.tokens: list[int] = []
        self.bans: dict[tuple[int, ...], set[int]] = {}
        """The tokens that broke the code, by those that came before."""
        self.must_restart = False
        """Set by `push` when the model has to go on from `tokens`, and not from what it wrote."""
        self._task, self._has_time = task, has_time
        self._settled = self._reading = Reading.of(task)
        self._lead = ""  # Unread text of tokens that were released with the line before.
        self._held: list[_Held] = []
        self._read = 0
        self._first: _Attempt | None = None
        self._tries = self._reopened = 0
        self._has_given_up = False

    @property
    def unsettled(self) -> str:
        return self._lead + "".join(held.text for held in self._held)

    def push(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token that is now final."""
        self.must_restart, pieces = False, list[str]()
        for token in tokens:
            if self.answer.finish_reason or self.must_restart:
                break
            before = self.answer.copy()
            self.tokens.append(token)
            self._held.append(_Held("".join(self.answer.push([token])), before))
            while (fault := self._read_on(pieces)) is not None:
                self._reopen(fault)
        self.must_restart &= not self.answer.finish_reason
        return pieces

    def report(self) -> CodeReport:
        blocks = self._settled.blocks
        names = [unknown_names(*block) for block in blocks if self._task.language == "python"]
        valid = all(is_valid(self._task, block) for block in blocks) if blocks else None
        return CodeReport(valid, self._reopened, tuple(sorted(set().union(*names))))

    def _read_on(self, pieces: list[str]) -> int | None:
        """Read the new lines, releasing what is at rest. Returns a fault's offset in `unsettled`."""
        while (end := (text := self.unsettled).find("\n", self._read) + 1) > 0:
            line, self._read = text[self._read : end], end
            self._reading = self._continued().after(line)
            if (fault := self._reading.fault) is not None:
                return self._offset(fault, line)
            is_due = self._reading.is_at_rest or text.count("\n", 0, end) >= _MOST_HELD_LINES
            if is_due and not self.answer.finish_reason and (pieces or end > len(self._lead)):
                self._release(pieces)
        if not self.answer.finish_reason:
            return None
        line, self._read = text[self._read :], len(text)
        last = self._continued().with_last(line, self._goes_on)
        if self.answer.finish_reason == "length":
            last = replace(last, is_checked=False)
        if last.fault is None:
            last = last.ended(must_be_whole=not self._goes_on)
        if last.fault is not None:
            self._reading = last
            return self._offset(last.fault, line)
        self._reading = last if self.answer.finish_reason == "length" else last.with_fence_closed()
        self._release(pieces)
        return None

    @property
    def _goes_on(self) -> bool:
        """Whether a suffix or the stop string follows the answer, which then need not be whole."""
        stop = self.answer.stop_string or ""
        is_top_level = self._task.language == "python" and re.match(r"\n\S", stop)
        return bool(self._task.after or (stop and not is_top_level and "```" not in stop))

    def _continued(self) -> Reading:
        return replace(self._reading, is_checked=False) if self._has_given_up else self._reading

    def _offset(self, fault: int, line: str) -> int:
        """A closing fence was read, but is no part of the code."""
        unread = 0 if self._reading.code.endswith(line.lstrip()) else len(line)
        return max(0, self._read - unread - fault)

    def _release(self, pieces: list[str]) -> None:
        text, start, count = self.unsettled, len(self._lead), 0
        while count < len(self._held) and (start < self._read or self.answer.finish_reason):
            start += len(self._held[count].text)
            count += 1
        pieces += [""] * count
        pieces[-1] += self._reading.text
        self._lead, self._read = text[self._read : start], 0
        del self._held[:count]
        self._settled = self._reading = replace(self._reading, text="")
        self._first, self._tries, self._has_given_up = None, 0, False

    def _reopen(self, fault: int) -> None:
        """The span's faulty tokens are forbidden one by one."""
        released, at = len(self.tokens) - len(self._held), self._token_at(fault)
        self._reading, self._read, self.must_restart = self._settled, 0, True
        is_spent = (
            self._tries == _TRIES or self._reopened == _TRIES_IN_ALL or released < self._num_sent
        )
        if is_spent or not self._held or not self._has_time(len(self._held)):
            self._give_up()
            return
        self._first = self._first or _Attempt(list(self.tokens), list(self._held), self.answer)
        self._tries += 1
        self._reopened += 1
        self.bans.setdefault(tuple(self.tokens[: released + at]), set()).add(
            self.tokens[released + at]
        )
        self.answer = self._held[at].answer.copy()
        del self._held[at:], self.tokens[released + at :]

    def _give_up(self) -> None:
        """The span stands as first written. The rest of its block cannot parse, and is not checked."""
        self.must_restart = self._first is not None
        if self._first:
            self.tokens, self._held, self.answer = self._first
            self.bans.clear()
        self._has_given_up = True

    def _token_at(self, offset: int) -> int:
        """At the very end, the first of the tokens that ended the answer."""
        ends = list(accumulate((len(held.text) for held in self._held), initial=len(self._lead)))
        at = bisect_right(ends, offset) - 1 if offset < ends[-1] else ends.index(ends[-1])
        return max(0, min(at, len(self._held) - 1))
