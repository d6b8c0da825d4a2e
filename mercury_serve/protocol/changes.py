"""An answer as its caller gets it, before it is shaped for a route."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mercury_serve.protocol.generation import CodeReport, Tally, TokenLogprob

Reason = Literal["stop", "length", "tool_calls", "content_filter"]


class CallPart(NamedTuple):
    number: int
    arguments: str
    id: str | None = None
    """Set, like the name, in a call's first part."""
    name: str | None = None


@dataclass
class Change:
    """What one of a request's choices has gained. The counts are totals."""

    choice: int
    tally: Tally = field(default_factory=lambda: Tally({}))
    content: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    draft: str = ""
    """Content that may follow, and may all change."""
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    finish_reason: Reason | None = None
    code: CodeReport | None = None

    def absorb(self, later: "Change") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        self.logprobs += later.logprobs
        for part in later.calls:
            self.add_call(part)
        self.tally, self.draft, self.code = later.tally, later.draft, later.code
        self.completion_tokens = later.completion_tokens
        self.reasoning_tokens = later.reasoning_tokens
        self.finish_reason = later.finish_reason

    def add_call(self, part: CallPart) -> None:
        if self.calls and (last := self.calls[-1]).number == part.number:
            self.calls[-1] = last._replace(arguments=last.arguments + part.arguments)
        else:
            self.calls.append(part)
