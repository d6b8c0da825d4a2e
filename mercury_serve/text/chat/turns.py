"""Rearranges a chat for a template that would refuse, or leave out, some of its turns."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

from mercury_serve.text.chat.template import ChatTemplate

Turn = dict[str, Any]


def with_one_system_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Joins the leading system turns. A later one becomes the user's, which keeps the cached prefix."""
    runs: list[list[Turn]] = []
    was_converted = False
    for turn in turns:
        previous = runs[-1][0]["role"] if runs else "system"
        converts = turn["role"] == "system" and previous != "system"
        role = "user" if converts else turn["role"]
        if runs and role == previous and (role == "system" or converts or was_converted):
            runs[-1].append(turn)
        else:
            runs.append([turn | {"role": role}])
        was_converted = converts
    return list(map(joined, runs))


def fitted(turns: list[Turn], template: ChatTemplate, with_tools: bool) -> list[Turn]:
    """Returns the turns in an order that the template takes. A chat that it takes already is unchanged."""
    turns = _without_pairs(turns, template.refused_pairs)
    if not template.has_parallel_calls and any("tool_calls" in turn for turn in turns):
        turns = list(_one_call_at_a_time(turns))
    first = turns[0]
    if first["role"] == "system" and not template.shows_system(turns[-1]["role"], with_tools):
        length = 2 if turns[1:] and turns[1]["role"] == "user" else 1
        return [joined([first | {"role": "user"}, *turns[1:length]]), *turns[length:]]
    return turns


def joined(run: Sequence[Turn]) -> Turn:
    """Returns one turn, in the role of the first, with the text, the reasoning and the calls of them all."""
    if len(run) == 1:
        return run[0]
    whole = dict(run[0])
    for field in ("content", "reasoning_content"):
        if texts := [turn[field] for turn in run if turn.get(field)]:
            whole[field] = "\n\n".join(texts)
    if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
        whole["tool_calls"] = calls
    return whole


def _without_pairs(turns: list[Turn], refused: Collection[tuple[str, str]]) -> list[Turn]:
    if not refused:
        return turns
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and (runs[-1][0]["role"], turn["role"]) in refused:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return list(map(joined, runs))


def _one_call_at_a_time(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Gives each call a turn of its own, followed by its result."""
    starts = [at for at, turn in enumerate(turns) if at == 0 or turn["role"] != "tool"]
    for start, end in pairwise([*starts, len(turns)]):
        turn, *results = turns[start:end]
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            yield from (turn, *results)
            continue
        # Results may come in any order, and those that name no call stay in theirs.
        places = {result.get("tool_call_id"): at for at, result in enumerate(results)}
        calls = sorted(calls, key=lambda call: places.get(call["id"], len(results)))
        for at, call in enumerate(calls):
            yield (turn if at == 0 else {"role": "assistant", "content": ""}) | {
                "tool_calls": [call]
            }
            yield from results[at : at + 1]
        yield from results[len(calls) :]
