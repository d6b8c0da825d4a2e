"""Tools for a model whose template has none, or writes calls in a form of its own."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from mercury_serve.text.markers import CALL

Turn = dict[str, Any]

_HOW_TO_CALL = (
    f'To call one, write:\n{CALL.open}\n{{"name": NAME, "arguments": {{...}}}}\n{CALL.close}'
)


def call_text(function: Mapping[str, Any]) -> str:
    return f"{CALL.open}\n{json.dumps(function, ensure_ascii=False)}\n{CALL.close}"


def in_plain_turns(turns: Sequence[Turn], tools: Sequence[Turn], has_system: bool) -> list[Turn]:
    """The same chat, with the tools, their calls and their results written into ordinary turns."""
    names = {c["id"]: c["function"]["name"] for turn in turns for c in turn.get("tool_calls", ())}
    plain: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = (f"{_author(turn, names)} returned: {turn['content']}" for turn in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_written, group)
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = f"You have these tools:\n{listed}\n{_HOW_TO_CALL}"
    first, *rest = plain
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest]
    if has_system:
        return [{"role": "system", "content": offer}, *plain]
    return [first | {"content": f"{offer}\n\n{first['content']}"}, *rest]


def _author(result: Turn, names: Mapping[str, str]) -> str:
    return names.get(result.get("tool_call_id", "")) or result.get("name") or "The tool"


def _with_calls_written(turn: Turn) -> Turn:
    parts = [turn["content"], *(call_text(call["function"]) for call in turn.get("tool_calls", ()))]
    others = {name: value for name, value in turn.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, parts))}
