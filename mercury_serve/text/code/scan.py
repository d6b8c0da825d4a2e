"""Scans an answer line by line: finds its code, checks the syntax, and repairs indentation and fences."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mercury_serve.protocol.replica import CodeTask
from mercury_serve.text.code.syntax import Verdict, check_syntax

_FENCE = re.compile(r"\s*(`{3,})\s*([^\s`]*)[^`]*$")
_LOOKS_LIKE_CODE = re.compile(
    r"(def|class|import|from|package|func|function|const|let|var|export|async|public|private|static"
    r"|interface|type|template|using|namespace|struct|int|void|return) |#include|@\w|//|/\*"
)
_TAGS = {
    "python": ("py", "python3"),
    "javascript": ("js", "jsx"),
    "typescript": ("ts",),
    "go": ("golang",),
    "cpp": ("c++", "cc", "cxx"),
}


class CodeBlock(NamedTuple):
    """A finished block of code, including any of the prompt that it continues."""

    code: str
    start: int
    """The offset in `code` at which the answer's own part begins."""


@dataclass(frozen=True)
class CodeScan:
    """The state of the scan after some lines. It is immutable, so going back means keeping an older one."""

    task: CodeTask
    place: Literal["start", "prose", "code", "other_code"]
    text: str = ""
    """The lines scanned so far, with their repairs, as they will be sent."""
    code: str = ""
    start: int = 0
    fence: str = ""
    margin: str | None = None
    """The indentation of a fenced block as a whole."""
    verdict: Verdict = Verdict(is_whole=True)  # noqa: RUF009 - A tuple.
    is_checked: bool = True
    blocks: tuple[CodeBlock, ...] = ()

    @classmethod
    def of(cls, task: CodeTask) -> "CodeScan":
        if task.before is None:
            return cls(task, "start")
        scan = cls(task, "code", code=task.before, start=len(task.before), fence=task.fence)
        return replace(scan, margin="", verdict=Verdict(), is_checked=task.is_sound)

    @property
    def is_settled(self) -> bool:
        """Whether the lines so far are safe to send, because no later line could reveal an error in them."""
        if self.place != "code" or not self.is_checked or self.verdict.is_whole:
            return True
        return self.task.language != "python" and self.code.rstrip().endswith((";", "{", "}"))

    @property
    def fault(self) -> int | None:
        """The distance of the syntax error from the end of the code, in characters, if there is one."""
        at = self.verdict.fault
        return len(self.code) - at if self.is_checked and at is not None else None

    def after(self, line: str) -> "CodeScan":
        fence = _FENCE.match(line)
        if self.place in ("start", "prose"):
            return self._outside(line, fence)
        if fence and self.fence and len(fence[1]) >= len(self.fence) and not fence[2]:
            ended = self.ended(must_be_whole=True)
            if ended.fault is not None:
                return ended
            return replace(ended, text=self.text + line, fence="")
        if fence and not self.fence and not self._own.strip():
            return self  # Drop a stray fence around text that continues a file.
        if fence and not self.fence and self.task.before is None:
            ended = self.ended(must_be_whole=True)
            return ended if ended.fault is not None else ended.after(line)
        is_transcript = self.margin is None and line.lstrip().startswith((">>>", "$ "))
        if self.place == "other_code" or is_transcript:
            return replace(self, place="other_code", text=self.text + line)
        return self._with_code(line)

    def ended(self, must_be_whole: bool) -> "CodeScan":
        """Closes the open block, or records a syntax error if the block cannot end here."""
        if self.place != "code":
            return replace(self, place="prose")
        following = "".join(self.task.after.splitlines(keepends=True)[:20])
        verdict = check_syntax(self.task.language, _with_line_end(self.code + following))
        is_broken = verdict.fault is not None or (must_be_whole and not verdict.is_whole)
        if self.is_checked and is_broken:
            at = len(self.code) if verdict.fault is None else min(verdict.fault, len(self.code))
            return replace(self, verdict=Verdict(at))
        is_reported = (self.task.is_sound or self.start == 0) and self.code.strip()
        blocks = (*self.blocks, CodeBlock(self.code, self.start)) if is_reported else self.blocks
        return CodeScan(self.task, "prose", self.text, fence=self.fence, blocks=blocks)

    def with_last(self, partial_line: str, goes_on: bool) -> "CodeScan":
        """Adds the last line. If other text may finish it (`goes_on`), it is checked when the block ends."""
        if not partial_line:
            return self
        if self.place == "code" and goes_on and not _FENCE.match(partial_line):
            return replace(self, text=self.text + partial_line, code=self.code + partial_line)
        return self.after(partial_line)

    def with_fence_closed(self) -> "CodeScan":
        if not self.fence or self.task.before is not None:
            return self
        return replace(self, text=_with_line_end(self.text) + self.fence, fence="")

    @property
    def _own(self) -> str:
        return self.code[self.start :]

    def _outside(self, line: str, fence: re.Match[str] | None) -> "CodeScan":
        language = self.task.language
        if fence:
            tag = fence[2].lower()
            if not tag and not self.blocks:  # Later bare blocks usually show output.
                line, tag = line.replace(fence[1], fence[1] + language, 1), language
            is_ours = tag in (language, *_TAGS.get(language, ()))
            place: Literal["code", "other_code"] = "code" if is_ours else "other_code"
            return replace(self, place=place, text=self.text + line, fence=fence[1])
        if self.place == "start" and _LOOKS_LIKE_CODE.match(line):
            return replace(self, place="code").after(line)
        return replace(self, place="prose" if line.strip() else self.place, text=self.text + line)

    def _with_code(self, line: str) -> "CodeScan":
        if not line.strip():
            return replace(self, text=self.text + line, code=self.code + line)
        margin = _indent(line) if self.margin is None else self.margin
        kept = margin if line.startswith(margin) else ""
        line = line.removeprefix(kept)
        verdict = check_syntax(self.task.language, _with_line_end(self.code + line))
        if verdict.is_indentation and self.code[-1:] in ("", "\n"):
            for indent in _likely_indents(self.code, _indent(line)):
                repaired = indent + line.lstrip(" \t")
                trial = check_syntax("python", _with_line_end(self.code + repaired))
                if trial.fault is None:
                    line, verdict = repaired, trial
                    break
        text, code = self.text + kept + line, self.code + line
        return replace(self, text=text, code=code, margin=margin, verdict=verdict)


def is_valid(task: CodeTask, block: CodeBlock) -> bool:
    return check_syntax(task.language, _with_line_end(block.code + task.after)).is_whole


def _likely_indents(code: str, written: str) -> list[str]:
    """Returns the open indentation levels and one deeper, nearest to the `written` one first."""
    levels: list[str] = []
    for line in filter(str.strip, code.split("\n")):
        indent = _indent(line)
        levels = [*(level for level in levels if len(level) < len(indent)), indent]
    step = next(filter(None, levels), "    ")
    width = len(written.expandtabs(4))
    options = [(levels[-1] if levels else "") + step, *reversed(levels)]
    return sorted(options, key=lambda indent: abs(len(indent.expandtabs(4)) - width))


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _with_line_end(text: str) -> str:
    return text if text.endswith("\n") else text + "\n"
