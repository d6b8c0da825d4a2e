"""The forms in which model families write reasoning and tool calls. Each is a row, chosen from the template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


_NONE, _THINK = Tags("", ""), Tags("<think>", "</think>")
_CALL, _RESULT = Tags("<tool_call>", "</tool_call>"), Tags("<tool_response>", "</tool_response>")


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """A call is `head`, its arguments and `tail`, inside `padding` and then inside the tags of `call`."""

    name: str
    think: Tags = _THINK
    think_label: str = ""
    """A word that follows the opening tag, and is not part of the reasoning."""
    call: Tags = _CALL
    """If these are empty, an answer is either text or one call."""
    padding: Tags = _NONE
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    separator: str | None = None
    """If set, all calls share one pair of tags, with this between them."""
    quote: str | None = None
    """If set, arguments are not JSON: keys are bare, and strings lie between two of this token."""
    call_token: str | None = None
    """A control token that the model may write before a call."""
    result: Tags = _RESULT
    # The fields below are for a template that has no tools.
    offer: str = ""
    """The system message that lists `TOOLS`."""
    lists_tools_as_array: bool = False
    after_results: str = ""

    @property
    def tags(self) -> list[str]:
        """The tags that a parser must see, even if they are control tokens."""
        return [tag for tag in (*self.think, *self.call, self.quote) if tag]

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def calls_text(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Writes calls whose arguments are JSON."""
        calls = [
            self.head_of(each["name"])
            + json.dumps(each["arguments"], ensure_ascii=False)
            + self.tail
            for each in functions
        ]
        bodies = [self.separator.join(calls)] if self.separator and calls else calls
        lead, end = self.call.open + self.padding.open, self.padding.close + self.call.close
        return "\n".join(lead + body + end for body in bodies)


HERMES = ChatFormat(
    name="hermes",  # Also Qwen's, SDAR's and LLaDA2's.
    padding=Tags("\n", "\n"),
    offer=(
        "You have these tools:\nTOOLS\nTo call one, write:\n"
        '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
    ),
)
LLAMA3 = ChatFormat(
    name="llama3",
    call=_NONE,
    head='{"name": "NAME", "parameters": ',
    call_token="<|python_tag|>",
)
GEMMA = ChatFormat(
    name="gemma",
    think=Tags("<|channel>", "<channel|>"),
    think_label="thought",
    call=Tags("<|tool_call>", "<tool_call|>"),
    head="call:NAME",
    tail="",
    quote='<|"|>',
    result=Tags("<|tool_response>", "<tool_response|>"),
)
SMOLLM2 = ChatFormat(
    name="smollm2",
    padding=Tags("[", "]"),
    separator=", ",
    lists_tools_as_array=True,
    offer=(
        "You can call these functions:\n<tools>TOOLS</tools>\n\n"
        "When you need one, reply in this format and with nothing else:\n"
        '<tool_call>[{"name": "function_name", "arguments": {"argument": "value"}}]</tool_call>'
    ),
    # Without this, the model answers every result by making the same call again.
    after_results=(
        "\n\nIf this answers my question, tell me the answer in a sentence. "
        "If not, call a different function."
    ),
)
