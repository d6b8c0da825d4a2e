"""Reads an answer line by line: finds its code, judges it, and mends indentation and fences."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mercury_serve.protocol.replica import CodeTask
from mercury_serve.text.code.syntax import Verdict, judge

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
    code: str
    start: int
    """Where the answer's own part begins."""


@dataclass(frozen=True)
class Reading:
    task: CodeTask
    place: Literal["start", "prose", "code", "other_code"]
    text: str = ""
    """The lines read, as they are to be sent."""
    code: str = ""
    start: int = 0
    fence: str = ""
    margin: str | None = None
    """The indentation of a fenced block as a whole."""
    verdict: Verdict = Verdict(is_whole=True)  # noqa: RUF009 - A tuple.
    is_checked: bool = True
    blocks: tuple[CodeBlock, ...] = ()

    @classmethod
    def of(cls, task: CodeTask) -> "Reading":
        if task.before is None:
            return cls(task, "start")
        return cls(
            task,
            "code",
            "",
            task.before,
            len(task.before),
            task.fence,
            "",
            Verdict(),
            task.is_sound,
        )

    @property
    def is_at_rest(self) -> bool:
        """Whether no later line could show a fault in those so far."""
        ends_statement = self.task.language != "python" and self.code.rstrip().endswith(
            (";", "{", "}")
        )
        return (
            self.place != "code" or not self.is_checked or self.verdict.is_whole or ends_statement
        )

    @property
    def fault(self) -> int | None:
        """How far from the end of the text read the code is broken."""
        at = self.verdict.fault
        return len(self.code) - at if self.is_checked and at is not None else None

    def after(self, line: str) -> "Reading":
        fence = _FENCE.match(line)
        if self.place in ("start", "prose"):
            return self._outside(line, fence)
        if fence and self.fence and len(fence[1]) >= len(self.fence) and not fence[2]:
            ended = self.ended(must_be_whole=True)
            return (
                ended
                if ended.fault is not None
                else replace(ended, text=self.text + line, fence="")
            )
        if fence and not self.fence and not self._own.strip():
            return self  # A stray fence around text that continues a file.
        if fence and not self.fence and self.task.before is None:
            ended = self.ended(must_be_whole=True)
            return ended if ended.fault is not None else ended.after(line)
        if self.place == "other_code" or (
            self.margin is None and line.lstrip().startswith((">>>", "$ "))
        ):
            return replace(self, place="other_code", text=self.text + line)
        return self._with_code(line)

    def ended(self, must_be_whole: bool) -> "Reading":
        """With the open block closed, or if it cannot end here, with that as its fault."""
        if self.place != "code":
            return replace(self, place="prose")
        following = "".join(self.task.after.splitlines(keepends=True)[:20])
        verdict = judge(self.task.language, _with_line_end(self.code + following))
        if self.is_checked and (
            verdict.fault is not None or (must_be_whole and not verdict.is_whole)
        ):
            at = len(self.code) if verdict.fault is None else min(verdict.fault, len(self.code))
            return replace(self, verdict=Verdict(at))
        is_judged = self.task.is_sound or self.start == 0
        block = (CodeBlock(self.code, self.start),) * (is_judged and bool(self.code.strip()))
        return Reading(self.task, "prose", self.text, fence=self.fence, blocks=self.blocks + block)

    def with_last(self, partial_line: str, goes_on: bool) -> "Reading":
        """With `goes_on`, other text may finish the line, so it is judged only when the block ends."""
        if not partial_line:
            return self
        if self.place == "code" and goes_on and not _FENCE.match(partial_line):
            return replace(self, text=self.text + partial_line, code=self.code + partial_line)
        return self.after(partial_line)

    def with_fence_closed(self) -> "Reading":
        if not self.fence or self.task.before is not None:
            return self
        return replace(self, text=_with_line_end(self.text) + self.fence, fence="")

    @property
    def _own(self) -> str:
        return self.code[self.start :]

    def _outside(self, line: str, fence: re.Match[str] | None) -> "Reading":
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

    def _with_code(self, line: str) -> "Reading":
        if not line.strip():
            return replace(self, text=self.text + line, code=self.code + line)
        margin = _indent(line) if self.margin is None else self.margin
        kept = margin if line.startswith(margin) else ""
        line = line.removeprefix(kept)
        verdict = judge(self.task.language, _with_line_end(self.code + line))
        if verdict.is_indentation and self.code[-1:] in ("", "\n"):
            for indent in _likely_indents(self.code, _indent(line)):
                mended = indent + line.lstrip(" \t")
                if (trial := judge("python", _with_line_end(self.code + mended))).fault is None:
                    line, verdict = mended, trial
                    break
        return replace(
            self,
            text=self.text + kept + line,
            code=self.code + line,
            margin=margin,
            verdict=verdict,
        )


def is_valid(task: CodeTask, block: CodeBlock) -> bool:
    return judge(task.language, _with_line_end(block.code + task.after)).is_whole


def _likely_indents(code: str, written: str) -> list[str]:
    """The open levels and one deeper, nearest first."""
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
