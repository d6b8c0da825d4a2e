"""The tags with which models set off reasoning and tool calls."""

from typing import NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


CALL = Tags("<tool_call>", "</tool_call>")
RESULT = Tags("<tool_response>", "</tool_response>")
THOUGHT = Tags("<think>", "</think>")
