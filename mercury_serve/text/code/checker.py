"""Holds generated code back until it parses, and has the engine regenerate a span that does not."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from mercury_serve.protocol.replica import CodeReport, CodeTask
from mercury_serve.text.answer import Answer
from mercury_serve.text.code.names import unknown_names
from mercury_serve.text.code.scan import CodeScan, is_valid

_MAX_SPAN_TRIES, _MAX_ANSWER_TRIES = 4, 16
_MAX_HELD_LINES = 24


class _HeldToken(NamedTuple):
    text: str
    answer: Answer
    """The state of the answer before this token."""


class _Attempt(NamedTuple):
    tokens: list[int]
    held: list[_HeldToken]
    answer: Answer


class CodeChecker:
    """Checks one answer's code token by token, so the outcome does not depend on how steps grouped them."""

    def __init__(
        self, task: CodeTask, answer: Answer, has_time: Callable[[int], bool], num_sent: int = 0
    ) -> None:
        """`has_time` says whether the deadline leaves room to generate that many tokens again.

        The first `num_sent` tokens reached the caller from another replica, and cannot be taken back.
        """
        self._num_sent = num_sent
        self.answer = answer
        self.tokens: list[int] = []
        self.bans: dict[tuple[int, ...], set[int]] = {}
        """The tokens that broke the code, keyed by all the tokens that came before them."""
        self.must_restart = False
        """Set by `push` when the engine must continue from `tokens`, and discard what it generated."""
        self._task, self._has_time = task, has_time
        self._settled = self._scan = CodeScan.of(task)
        self._lead = ""  # Unscanned text of the tokens that were released with the line before.
        self._held: list[_HeldToken] = []
        self._scanned = 0
        self._first: _Attempt | None = None
        self._tries = self._reopened = 0
        self._has_given_up = False

    @property
    def unsettled(self) -> str:
        return self._lead + "".join(held.text for held in self._held)

    def push(self, tokens: Sequence[int]) -> list[str]:
        """Takes new tokens, and returns the text of each token that has become final."""
        self.must_restart, pieces = False, list[str]()
        for token in tokens:
            if self.answer.finish_reason or self.must_restart:
                break
            before = self.answer.copy()
            self.tokens.append(token)
            self._held.append(_HeldToken("".join(self.answer.push([token])), before))
            while (fault := self._scan_new_lines(pieces)) is not None:
                self._reopen(fault)
        self.must_restart &= not self.answer.finish_reason
        return pieces

    def report(self) -> CodeReport:
        blocks = self._settled.blocks
        names = [unknown_names(*block) for block in blocks if self._task.language == "python"]
        valid = all(is_valid(self._task, block) for block in blocks) if blocks else None
        return CodeReport(valid, self._reopened, tuple(sorted(set().union(*names))))

    def _scan_new_lines(self, pieces: list[str]) -> int | None:
        """Scans the new lines and releases the settled ones. Returns a syntax error's offset in `unsettled`."""
        while (end := (text := self.unsettled).find("\n", self._scanned) + 1) > 0:
            line, self._scanned = text[self._scanned : end], end
            self._scan = self._continued().after(line)
            if (fault := self._scan.fault) is not None:
                return self._offset(fault, line)
            is_due = self._scan.is_settled or text.count("\n", 0, end) >= _MAX_HELD_LINES
            if is_due and not self.answer.finish_reason and (pieces or end > len(self._lead)):
                self._release(pieces)
        if not self.answer.finish_reason:
            return None
        line, self._scanned = text[self._scanned :], len(text)
        last = self._continued().with_last(line, self._goes_on)
        if self.answer.finish_reason == "length":
            last = replace(last, is_checked=False)
        if last.fault is None:
            last = last.ended(must_be_whole=not self._goes_on)
        if last.fault is not None:
            self._scan = last
            return self._offset(last.fault, line)
        self._scan = last if self.answer.finish_reason == "length" else last.with_fence_closed()
        self._release(pieces)
        return None

    @property
    def _goes_on(self) -> bool:
        """Whether a suffix or the stop string follows the answer, which then need not be complete."""
        stop = self.answer.stop_string or ""
        is_top_level = self._task.language == "python" and re.match(r"\n\S", stop)
        return bool(self._task.after or (stop and not is_top_level and "```" not in stop))

    def _continued(self) -> CodeScan:
        return replace(self._scan, is_checked=False) if self._has_given_up else self._scan

    def _offset(self, fault: int, line: str) -> int:
        """Converts a distance from the code's end to an offset. A closing fence is not part of the code."""
        fence_length = 0 if self._scan.code.endswith(line.lstrip()) else len(line)
        return max(0, self._scanned - fence_length - fault)

    def _release(self, pieces: list[str]) -> None:
        text, start, count = self.unsettled, len(self._lead), 0
        while count < len(self._held) and (start < self._scanned or self.answer.finish_reason):
            start += len(self._held[count].text)
            count += 1
        pieces += [""] * count
        pieces[-1] += self._scan.text
        self._lead, self._scanned = text[self._scanned : start], 0
        del self._held[:count]
        self._settled = self._scan = replace(self._scan, text="")
        self._first, self._tries, self._has_given_up = None, 0, False

    def _reopen(self, fault: int) -> None:
        """Rolls back to the token at the syntax error and bans it there, so each retry bans one more token."""
        released, at = len(self.tokens) - len(self._held), self._token_at(fault)
        self._scan, self._scanned, self.must_restart = self._settled, 0, True
        is_spent = self._tries == _MAX_SPAN_TRIES or self._reopened == _MAX_ANSWER_TRIES
        was_sent = released < self._num_sent
        if is_spent or was_sent or not self._held or not self._has_time(len(self._held)):
            self._give_up()
            return
        self._first = self._first or _Attempt(list(self.tokens), list(self._held), self.answer)
        self._tries += 1
        self._reopened += 1
        index = released + at
        self.bans.setdefault(tuple(self.tokens[:index]), set()).add(self.tokens[index])
        self.answer = self._held[at].answer.copy()
        del self._held[at:], self.tokens[index:]

    def _give_up(self) -> None:
        """Restores the span as first generated. The rest of its block cannot parse, so it is not checked."""
        self.must_restart = self._first is not None
        if self._first:
            self.tokens, self._held, self.answer = self._first
            self.bans.clear()
        self._has_given_up = True

    def _token_at(self, offset: int) -> int:
        """Returns the held token at `offset`, or at the very end, the first token that ended the answer."""
        ends = list(accumulate((len(held.text) for held in self._held), initial=len(self._lead)))
        at = bisect_right(ends, offset) - 1 if offset < ends[-1] else ends.index(ends[-1])
        return max(0, min(at, len(self._held) - 1))
