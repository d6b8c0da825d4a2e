"""Prompts for filling in the middle of a file, and for rewriting a marked part of one."""

import re
from typing import NamedTuple

from mercury_engines import RequestError
from mercury_serve.protocol.messages import Message

FENCE = "```"

_FIM_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>", "<file_sep>"),
)
_TELLING = 8  # Visible characters of a suffix that are unlikely to be written by chance.
_LONGEST_ECHO = 200
_CURSOR = "<|cursor|>"
_TAG = re.compile(r"<\|/?[a-z_]+\|>\n?")


class FimTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int
    ends: frozenset[int]

    @classmethod
    def among(cls, added: dict[str, int]) -> "FimTokens | None":
        for prefix, suffix, middle, *ends in _FIM_TOKENS:
            if {prefix, suffix, middle} <= added.keys():
                end_ids = frozenset(added[end] for end in (*ends, "<|endoftext|>") if end in added)
                return cls(added[prefix], added[suffix], added[middle], end_ids)
        return None


def echo_of(suffix: str) -> str:
    """The start of a suffix. An answer that comes to write it has filled the gap."""
    echo = ""
    for line in re.sub(r"\A\s*\n", "\n", suffix).splitlines(keepends=True):
        echo += line
        if len("".join(echo.split())) >= _TELLING:
            return echo.rstrip()[:_LONGEST_ECHO]
    return echo[:_LONGEST_ECHO] if echo.strip() else ""


class Edit(NamedTuple):
    """The sections of an edit request."""

    before: str
    region: str
    after: str
    history: str
    snippets: str

    @classmethod
    def parse(cls, message: Message) -> "Edit":
        """A message with no `code_to_edit` is all to be edited."""
        if message.role != "user":
            raise RequestError("an edit takes one message, from the user", "messages")
        text = message.content
        file = _split(text, "current_file_content")
        history, snippets = (
            _TAG.sub("", (_split(text, name) or ("", "", ""))[1]).strip()
            for name in ("edit_diff_history", "recently_viewed_code_snippets")
        )
        scope = file[1] if file and "<|code_to_edit|>" in file[1] else text
        before, region, after = _split(scope, "code_to_edit") or ("", file[1] if file else text, "")
        before = re.sub(r"\Acurrent_file_path:.*\n", "", before)
        if scope is text:
            before = after = ""
        return cls(before, region.replace(_CURSOR, ""), after, history, snippets)

    def instruction(self) -> str:
        whole = self.before + self.region + self.after
        sections = {
            "Related code": self.snippets,
            "My latest changes": self.history,
            "The file": whole if whole != self.region else "",
        }
        context = "".join(
            f"{title}:\n{_fenced(body)}\n\n" for title, body in sections.items() if body
        )
        return (
            f"{context}Rewrite this part with the next change that it needs, and nothing else:\n"
            f"{_fenced(self.region)}"
        )


def _fenced(code: str) -> str:
    return f"{FENCE}\n{code.rstrip()}\n{FENCE}"


def _split(text: str, name: str) -> tuple[str, str, str] | None:
    """What stands before, in and after a section."""
    before, opened, rest = text.partition(f"<|{name}|>")
    inside, closed, after = rest.partition(f"<|/{name}|>")
    if opened and not closed:
        raise RequestError(f"the section <|{name}|> is never closed", "messages")
    return (before, inside.removeprefix("\n"), after.removeprefix("\n")) if opened else None
