"""Builds the Lark grammar for structured output and tool calls, and refuses formats that do not compile."""

import json
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from llguidance import regex_to_lark

from mercury_engines import RequestError
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.replica import Grammar
from mercury_serve.protocol.requests import ChatRequest
from mercury_serve.text.grammar_sandbox import SECONDS, TOO_COMPLEX, compile_error
from mercury_serve.text.schemas import error_location, looser_schemas, prepare_schema
from mercury_serve.text.special_tokens import CALL, THINK_TAGS

Thinking = Literal["never", "optional", "begun"]

MAX_CHARACTERS = 100_000
MAX_CALLS = 16

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"


def grammar_for(
    form: Format | None,
    chat: ChatRequest | None,
    thinking: Thinking,
    tag_ids: Mapping[str, int],
    salt: str = "",
) -> Grammar | None:
    """Returns the grammar that the answer must follow, or None if the answer is unconstrained.

    `tag_ids` has the tags that are single tokens, which llguidance does not match as text. Compiled rules are
    cached per `salt`, since a fast reply would reveal to one tenant what another has sent.
    """
    functions = _argument_rules(chat, salt) if chat else {}
    if not form and not functions:
        return None

    def tag(text: str) -> str:
        return f"<[{tag_ids[text]}]>" if text in tag_ids else json.dumps(text)

    def up_to(name: str, text: str) -> str:
        if text in tag_ids:
            return f"{name}: {name.upper()} {tag(text)}\n{name.upper()}: {_without(text)}"
        return f"{name}[lazy]: {_ANY_TEXT} {tag(text)}"

    rules, answers = [], []
    is_free = chat is None or not functions or chat.tool_choice.mode == "auto"
    if form and (shaped := _rule(form, salt)) and is_free:
        rules.append(f"shaped: {shaped}")
        answers.append("shaped")
    if chat and functions:
        is_single = chat.tool_choice.function is not None or not chat.parallel_tool_calls
        # Only models trained on the tags get a line break between calls. Others take it for prose.
        gap = '"\\n"? ' if CALL.open in tag_ids else ""
        more = "" if is_single else f"({gap}{tag(CALL.open)} call){{0,{MAX_CALLS - 1}}}"
        bodies = []
        for index, (name, arguments) in enumerate(functions.items()):
            head = json.dumps(f'{{"name": "{name}", "arguments": ', ensure_ascii=False)
            rules.append(f"arguments_{index}: {arguments}")
            bodies.append(f"{head} arguments_{index}")
        rules.append(f'call: "\\n" ({" | ".join(bodies)}) "}}\\n" {tag(CALL.close)}')
        if is_free and not form:
            rules.append(up_to("lead", CALL.open))
            answers += [f"lead call {more}", "LEAD" if CALL.open in tag_ids else _ANY_TEXT]
        else:
            answers.append(f"{tag(CALL.open)} call {more}")
    lead = {
        "never": "",
        "optional": f"({tag(THINK_TAGS.open)} thought /\\n{{1,2}}/?)?",
        "begun": "thought /\\n{1,2}/?",
    }
    if thinking != "never":
        rules.append(up_to("thought", THINK_TAGS.close))
    start = f"start: {lead[thinking]} ({' | '.join(answers)})"
    return Grammar("\n".join([start, *rules]), form.param if form else "tools")


def error_summary(error: str) -> str:
    """Returns the part of an llguidance error that is worth showing to the caller."""
    cause = re.search(r"(?m)^error: .*", error)
    summary = cause[0].removeprefix("error: ") if cause else error.partition("\n")[0]
    summary = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", summary)
    return f"{summary:.300}"


def _argument_rules(chat: ChatRequest, salt: str) -> dict[str, str]:
    """Returns the grammar rule for the arguments of each function that may be called, by name."""
    names, choice = [tool.function.name for tool in chat.tools], chat.tool_choice
    callable_names = names if choice.names is None else choice.names
    if not set(callable_names) <= set(names):
        raise RequestError("tool_choice names a function that is not in tools", "tool_choice")
    if choice.mode == "required" and not callable_names:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    _limit_size([tool.function.parameters for tool in chat.offered_tools], "tools")
    functions, deadline = {}, time.monotonic() + SECONDS
    for index, tool in enumerate(chat.offered_tools):
        name, param = tool.function.name, f"tools[{index}].function"
        if name in names[:index]:
            raise RequestError(f"two tools are named {name}", f"{param}.name")
        schema = {"type": "object"} | (tool.function.parameters or {})
        if schema["type"] != "object":
            raise RequestError(f"{param}.parameters must describe an object", f"{param}.parameters")
        if not tool.function.parameters or schema == {"type": "object", "properties": {}}:
            schema = _NO_ARGUMENTS
        if time.monotonic() > deadline:
            raise RequestError(f"tools cannot be used: {TOO_COMPLEX}", "tools")
        if name in callable_names:
            form = Format("json", schema, f"{param}.parameters", tool.function.strict)
            functions[name] = _rule(form, salt)
    return functions


def _rule(form: Format, salt: str) -> str:
    return _checked_rule(form._replace(value=_limit_size(form.value, form.param)), salt)


@lru_cache(1024)
def _checked_rule(form: Format, salt: str) -> str:
    """`form.value` is encoded as JSON here, so that it can be a cache key."""
    value, param = json.loads(form.value), form.param
    if form.kind == "json":
        return _json_rule(prepare_schema(value, param, form.is_strict), form)
    if form.kind == "regex":
        if (len(value) - len(value.rstrip("\\"))) % 2:
            raise RequestError(f"{param} ends in the middle of an escape", param)
        rule = f"/{regex_to_lark(value, 'd')}/" if value else '""'
    else:
        rule = "/" + "|".join(map(_escape, value)) + "/"
    if error := compile_error(f"start: {rule}"):
        raise RequestError(f"{param} cannot be used: {error_summary(error)}", param)
    return rule


def _json_rule(schema: dict[str, Any], form: Format) -> str:
    def rule_of(schema: dict[str, Any]) -> str:
        return "%json " + json.dumps(schema, ensure_ascii=False)

    def compiles(schema: dict[str, Any]) -> bool:
        return time.monotonic() < deadline and not compile_error(f"start: {rule_of(schema)}")

    deadline = time.monotonic() + SECONDS
    if not (error := compile_error(f"start: {rule_of(schema)}")):
        return rule_of(schema)
    fallbacks = () if form.is_strict else looser_schemas(schema, compiles)
    if looser := next(filter(compiles, fallbacks), None):
        return rule_of(looser)
    where = error_location(schema, error)
    raise RequestError(
        f"{form.param} cannot be used{where:.200}: {error_summary(error)}", form.param
    )


def _limit_size(value: Any, param: str) -> str:
    encoded = json.dumps(value, ensure_ascii=False)
    if len(encoded) > MAX_CHARACTERS:
        raise RequestError(f"{param} is too large: the limit is {MAX_CHARACTERS} characters", param)
    return encoded


def _without(text: str) -> str:
    return f"{_ANY_TEXT} & ~/(?s:.*){_escape(text)}(?s:.*)/"


def _escape(text: str) -> str:
    """Returns a pattern that matches exactly `text`. `re.escape` writes escapes that llguidance rejects."""
    return "(?:" + "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text) + ")"
