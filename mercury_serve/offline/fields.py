"""Gives a row the job's request fields that it lacks, under the names that its own API has for them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mercury_serve.offline.rows import Json, RowRequest
from mercury_serve.protocol.decisions import DecisionsBody

DECISIONS = "/v1/decisions"
DECISION_FIELDS = DecisionsBody.model_fields.keys() - {"input", "questions"}
FORMATS = ("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice")

# A row that sets one name of a group has made its own choice for them all.
_GROUPS = (
    ("max_tokens", "max_completion_tokens", "max_output_tokens"),
    ("stop", "stop_sequences"),
    (*FORMATS, "text.format", "output_config.format", "output_format"),
    ("reasoning_effort", "reasoning.effort", "output_config.effort", "thinking_token_budget", "thinking"),
    ("tools", "functions"),
    ("tool_choice", "function_call"),
)  # fmt: skip


class _Spelling(NamedTuple):
    """Where an API keeps one of a chat's fields. A dot leads into an object."""

    path: str
    convert: Callable[[Any], Any] = lambda value: value


def _flat(value: Any) -> Any:
    """Turns `{"type": T, T: {...}}` into `{"type": T, ...}`, as Responses writes tools and formats."""
    if isinstance(value, list):
        return list(map(_flat, value))
    if not (
        isinstance(value, dict) and isinstance(value.get(kind := str(value.get("type"))), dict)
    ):
        return value
    return {
        "type": kind,
        **{name: _flat(v) if name == "tools" else v for name, v in value[kind].items()},
    }


def _anthropic_tools(tools: list[Json]) -> list[Json]:
    functions = (tool["function"] for tool in tools)
    return [
        each | {"input_schema": each.get("parameters", {"type": "object"})} for each in functions
    ]


def _anthropic_choice(choice: str | Json) -> Json:
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    return {**_flat(choice), "type": "tool"} if choice["type"] == "function" else choice


def _anthropic_format(form: Json) -> Json | None:
    return None if form["type"] == "text" else {"schema": {"type": "object"}} | _flat(form)


def _anthropic_thinking(budget: int) -> Json:
    return {"type": "enabled", "budget_tokens": budget}


_SPELLINGS = {
    "/v1/responses": {
        "max_tokens": _Spelling("max_output_tokens"),
        "max_completion_tokens": _Spelling("max_output_tokens"),
        "reasoning_effort": _Spelling("reasoning.effort"),
        "verbosity": _Spelling("text.verbosity"),
        "response_format": _Spelling("text.format", _flat),
        "tools": _Spelling("tools", _flat),
        "tool_choice": _Spelling("tool_choice", _flat),
        "logprobs": _Spelling("include", lambda on: ["message.output_text.logprobs"] if on else []),
    },
    "/v1/messages": {
        "max_completion_tokens": _Spelling("max_tokens"),
        "stop": _Spelling("stop_sequences", lambda stop: [stop] if isinstance(stop, str) else stop),
        "reasoning_effort": _Spelling("output_config.effort"),
        "thinking_token_budget": _Spelling("thinking", _anthropic_thinking),
        "response_format": _Spelling("output_config.format", _anthropic_format),
        "tools": _Spelling("tools", _anthropic_tools),
        "tool_choice": _Spelling("tool_choice", _anthropic_choice),
        "parallel_tool_calls": _Spelling(
            "tool_choice.disable_parallel_tool_use", lambda on: not on
        ),
    },
}
_BARE_OBJECTS = {"tool_choice": {"type": "auto"}}


def own_fields(body: Json) -> Json:
    """Returns the fields as the request's parser sees them: with those of `extra_body`, and without nulls."""
    extra = body.get("extra_body")
    merged = body | {"extra_body": None} | extra if isinstance(extra, dict) else body
    return {name: value for name, value in merged.items() if value is not None}


def with_job_fields(row: RowRequest, fields: Json) -> RowRequest:
    """`fields` have a chat's names, and must be valid there or in a completion."""
    own = own_fields(row.body)
    body, spellings = dict(own), _SPELLINGS.get(row.url, {})
    # In this order `max_completion_tokens` wins, as in a chat, and `tool_choice` precedes what goes into it.
    for name, value in sorted(own_fields(fields).items(), reverse=True):
        path, convert = spellings.get(name) or _Spelling(name)
        group = next((each for each in _GROUPS if name in each), ())
        is_taken = row.url != DECISIONS or name in DECISION_FIELDS
        if is_taken and not any(_has(own, each) for each in (path, *group)):
            outer, _, inner = path.partition(".")
            if not inner:
                body[outer] = convert(value)
            elif isinstance(others := body.get(outer, _BARE_OBJECTS.get(outer, {})), dict):
                body[outer] = others | {inner: convert(value)}
    return RowRequest(row.url, body)


def _has(body: Json, path: str) -> bool:
    outer, _, inner = path.partition(".")
    found = body.get(outer)
    return found is not None and (not inner or (isinstance(found, dict) and _has(found, inner)))
