"""Tool calling for a model whose chat template has no tools, or writes calls in an unknown form."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby

from mercury_engines import RequestError
from mercury_serve.text.chat.formats import ChatFormat
from mercury_serve.text.chat.turns import Turn, joined


def in_plain_turns(turns: Sequence[Turn], tools: Sequence[Turn], form: ChatFormat) -> list[Turn]:
    """Returns the same chat with the tools, their calls and their results written into ordinary turns."""
    if not tools:
        return _without_calls(turns)
    names = {call["id"]: call["function"]["name"] for call in _calls(turns)}
    plain: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = (_result(turn, names) for turn in group)
            plain.append({"role": "user", "content": "\n".join(results) + form.after_results})
        else:
            plain += (_with_calls_written(turn, form) for turn in group)
    if form.lists_tools_as_array:
        listed = json.dumps(tools, ensure_ascii=False)
    else:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = form.offer.replace("TOOLS", listed)
    first, *rest = plain
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest]
    return [{"role": "system", "content": offer}, *plain]


def _without_calls(turns: Sequence[Turn]) -> list[Turn]:
    """Describes each call beside its result: a model that saw calls would write more, with no tool on offer."""
    described = {}
    for call in _calls(turns):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        described[call["id"]] = f"{call['function']['name']}({arguments})"
    runs: list[list[Turn]] = []
    for turn in turns:
        if turn["role"] == "tool":
            if not runs or runs[-1][0]["role"] != "user":
                runs.append([])
            runs[-1].append({"role": "user", "content": _result(turn, described)})
        elif turn["content"] or "tool_calls" not in turn:
            runs.append([{name: value for name, value in turn.items() if name != "tool_calls"}])
    if not runs:
        raise RequestError(
            "the messages hold only tool calls, and no tools are offered", "messages"
        )
    return list(map(joined, runs))


def _calls(turns: Sequence[Turn]) -> list[Turn]:
    return [call for turn in turns for call in turn.get("tool_calls", ())]


def _result(turn: Turn, callers: Mapping[str, str]) -> str:
    caller = callers.get(turn.get("tool_call_id", "")) or turn.get("name") or "The tool"
    return f"{caller} returned: {turn['content']}"


def _with_calls_written(turn: Turn, form: ChatFormat) -> Turn:
    parts = [turn["content"], form.calls_text([call["function"] for call in _calls([turn])])]
    others = {name: value for name, value in turn.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, parts))}
