"""Builds the Lark grammar for structured output and tool calls, and refuses formats that do not compile."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from llguidance import regex_to_lark

from mercury_engines import RequestError
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.messages import MAX_AGENT_TOOLS
from mercury_serve.protocol.replica import Grammar
from mercury_serve.protocol.requests import ChatRequest
from mercury_serve.text.chat.formats import HERMES, ChatFormat
from mercury_serve.text.grammar.gemma_arguments import arguments_rule
from mercury_serve.text.grammar.lark import ANY_TEXT, escape, without
from mercury_serve.text.grammar.sandbox import SECONDS, TOO_COMPLEX, compile_error
from mercury_serve.text.grammar.schema_check import SchemaCheck
from mercury_serve.text.grammar.schemas import error_location, looser_schemas, prepare_schema

ThinkingState = Literal["never", "optional", "begun"]

MAX_CHARACTERS = 100_000
MAX_TOOL_CHARACTERS = 1_000_000  # For the schemas of all tools together.
MAX_CALLS = 16

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class _LarkRule(NamedTuple):
    lark: str
    unenforced: dict[str, Any] | None
    """Its schema, if it enforces only a part of that."""


@dataclass(frozen=True)
class Markup:
    """How a model marks reasoning and calls."""

    form: ChatFormat = HERMES
    ids: Mapping[str, int] = field(default_factory=dict)
    """The tags that are single tokens, which llguidance does not match as text."""
    is_native: bool = False
    """Whether the model's own template writes calls so."""

    def tag(self, text: str) -> str:
        return f"<[{self.ids[text]}]>" if text in self.ids else _literal(text)

    def up_to(self, name: str, text: str) -> str:
        """Returns a rule for any text, and then a tag."""
        if text in self.ids:
            return f"{name}: {name.upper()} {self.tag(text)}\n{name.upper()}: {without(text)}"
        return f"{name}[lazy]: {ANY_TEXT} {self.tag(text)}"


class AnswerConstraint(NamedTuple):
    """The grammar that an answer must follow, and the check of what that cannot promise of its schemas."""

    grammar: Grammar | None = None
    check: SchemaCheck | None = None


def constraint_for(
    form: Format | None,
    chat: ChatRequest | None,
    thinking: ThinkingState,
    markup: Markup,
    salt: str = "",
) -> AnswerConstraint:
    """Compiled rules are cached per `salt`, since a fast reply would reveal to one tenant what another sent."""
    functions = _argument_rules(chat, markup, salt) if chat else {}
    if not form and not functions:
        return AnswerConstraint()
    shaped = _rule(form, salt) if form else None
    grammar = Grammar(
        _lark(shaped, functions, chat, thinking, markup), form.param if form else "tools"
    )
    is_json = form is not None and form.kind == "json"
    if not (is_json or functions):
        return AnswerConstraint(grammar)
    arguments = {name: rule.unenforced for name, rule in functions.items()}
    return AnswerConstraint(
        grammar, SchemaCheck(is_json, shaped.unenforced if shaped else None, arguments)
    )


def _lark(
    shaped: _LarkRule | None,
    functions: Mapping[str, _LarkRule],
    chat: ChatRequest | None,
    thinking: ThinkingState,
    markup: Markup,
) -> str:
    rules, answers, think = [], [], markup.form.think
    is_free = chat is None or not functions or chat.tool_choice.mode == "auto"
    if shaped and is_free:
        rules.append(f"shaped: {shaped.lark}")
        answers.append("shaped")
    if chat and functions:
        is_single = chat.tool_choice.function is not None or not chat.parallel_tool_calls
        rules += _call_rules(functions, markup, is_single)
        opening = markup.form.call.open
        if not opening:
            token = markup.form.call_token
            answers.append(
                f"{markup.tag(token)}? calls" if token and token in markup.ids else "calls"
            )
            if is_free:
                heads = "|".join(escape(markup.form.head_of(name)) for name in functions)
                rules.append(f"PROSE: {ANY_TEXT} & ~/({heads})(?s:.*)/")
                answers.append("PROSE")
        elif is_free and not shaped:
            rules.append(markup.up_to("lead", opening))
            answers += ["lead calls", "LEAD" if opening in markup.ids else ANY_TEXT]
        else:
            answers.append(f"{markup.tag(opening)} calls")
    lead = {
        "never": "",
        "optional": f"({markup.tag(think.open)} thought /\\n{{1,2}}/?)?",
        "begun": "thought /\\n{1,2}/?",
    }
    if thinking != "never":
        rules.append(markup.up_to("thought", think.close))
    start = f"start: {lead[thinking]} ({' | '.join(answers)})"
    return "\n".join([start, *rules])


def _call_rules(functions: Mapping[str, _LarkRule], markup: Markup, is_single: bool) -> list[str]:
    """Returns the rules of `calls`, which is all that follows the first opening tag."""
    form, rules, bodies = markup.form, [], []
    for index, (name, arguments) in enumerate(functions.items()):
        rules.append(f"arguments_{index}: {arguments.lark}")
        bodies.append(f"{_literal(form.head_of(name))} arguments_{index}")
    rules.append(f"call: ({' | '.join(bodies)}) {_literal(form.tail)}")
    before, after = _literal(form.padding.open), _literal(form.padding.close)
    close = markup.tag(form.call.close)
    if form.separator:
        another = f"{_literal(form.separator)} call"
    else:
        # Only models trained on the tags get a line break between calls. Others take it for prose.
        gap = '"\\n"?' if markup.is_native or form.call.open in markup.ids else ""
        another = f"{after} {close} {gap} {markup.tag(form.call.open)} {before} call"
    more = "" if is_single or not form.call.open else f"({another}){{0,{MAX_CALLS - 1}}}"
    return [*rules, f"calls: {before} call {more} {after} {close}"]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def error_summary(error: str) -> str:
    """Returns the part of an llguidance error that is worth showing to the caller."""
    cause = re.search(r"(?m)^error: .*", error)
    summary = cause[0].removeprefix("error: ") if cause else error.partition("\n")[0]
    summary = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", summary)
    return f"{summary:.300}"


def _argument_formats(chat: ChatRequest) -> dict[str, Format]:
    """Returns the format of the arguments of each function that may be called, by name."""
    names, choice = {tool.function.name for tool in chat.tools}, chat.tool_choice
    callable_names = names if choice.names is None else set(choice.names)
    if not callable_names <= names:
        raise RequestError("tool_choice names a function that is not in tools", "tool_choice")
    if choice.mode == "required" and not callable_names:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    formats: dict[str, Format] = {}
    for index, tool in enumerate(chat.offered_tools):
        name, param = tool.function.name, f"tools[{index}].function"
        if name in formats:
            raise RequestError(f"two tools are named {name}", f"{param}.name")
        schema = {"type": "object"} | (tool.function.parameters or {})
        if schema["type"] != "object":
            raise RequestError(f"{param}.parameters must describe an object", f"{param}.parameters")
        if not tool.function.parameters or schema == {"type": "object", "properties": {}}:
            schema = _NO_ARGUMENTS
        formats[name] = Format("json", schema, f"{param}.parameters", tool.function.strict)
    return {name: form for name, form in formats.items() if name in callable_names}


def _argument_rules(chat: ChatRequest, markup: Markup, salt: str) -> dict[str, _LarkRule]:
    schemas = [tool.function.parameters for tool in chat.offered_tools]
    _limit_size(schemas, "tools", MAX_TOOL_CHARACTERS)
    rules, deadline = {}, time.monotonic() + SECONDS
    for index, (name, form) in enumerate(_argument_formats(chat).items()):
        if time.monotonic() > deadline:
            raise RequestError(f"tools cannot be used: {TOO_COMPLEX}", "tools")
        rules[name] = _rule(form, salt)  # This also checks the schema, for either syntax.
        if quote := markup.form.quote:
            lark = arguments_rule(form, f"a{index}", quote, markup.tag(quote))
            rules[name] = _LarkRule(lark, None if form.is_strict else form.value)
    return rules


def _rule(form: Format, salt: str) -> _LarkRule:
    lark, is_whole = _compiled(form._replace(value=_limit_size(form.value, form.param)), salt)
    return _LarkRule(lark, None if is_whole or form.is_strict else form.value)


@lru_cache(2 * MAX_AGENT_TOOLS)
def _compiled(form: Format, salt: str) -> tuple[str, bool]:
    """Returns a rule, and whether it enforces all of `form.value`, which is JSON here to be a cache key."""
    value, param = json.loads(form.value), form.param
    if form.kind == "json":
        lark, is_whole = _json_rule(prepare_schema(value, param, form.is_strict), form)
        # Preparing a schema that is not strict drops a `multipleOf` that would cost too much.
        return lark, is_whole and lark.count('"multipleOf"') == form.value.count('"multipleOf"')
    if form.kind == "regex":
        if (len(value) - len(value.rstrip("\\"))) % 2:
            raise RequestError(f"{param} ends in the middle of an escape", param)
        rule = f"/{regex_to_lark(value, 'd')}/" if value else '""'
    else:
        rule = "/" + "|".join(map(escape, value)) + "/"
    if error := compile_error(f"start: {rule}"):
        raise RequestError(f"{param} cannot be used: {error_summary(error)}", param)
    return rule, True


def _json_rule(schema: dict[str, Any], form: Format) -> tuple[str, bool]:
    def rule_of(schema: dict[str, Any]) -> str:
        return "%json " + json.dumps(schema, ensure_ascii=False)

    def compiles(schema: dict[str, Any]) -> bool:
        return time.monotonic() < deadline and not compile_error(f"start: {rule_of(schema)}")

    deadline = time.monotonic() + SECONDS
    if not (error := compile_error(f"start: {rule_of(schema)}")):
        return rule_of(schema), True
    fallbacks = () if form.is_strict else looser_schemas(schema, compiles)
    if looser := next(filter(compiles, fallbacks), None):
        return rule_of(looser), False
    where = error_location(schema, error)
    raise RequestError(
        f"{form.param} cannot be used{where:.200}: {error_summary(error)}", form.param
    )


def _limit_size(value: Any, param: str, limit: int = MAX_CHARACTERS) -> str:
    encoded = json.dumps(value, ensure_ascii=False)
    if len(encoded) > limit:
        raise RequestError(f"{param} is too large: the limit is {limit} characters", param)
    return encoded
