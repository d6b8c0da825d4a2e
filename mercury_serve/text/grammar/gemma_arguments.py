"""Gemma's syntax for a tool's arguments, which is JSON's with bare keys and a token for the quote.

This module compiles a schema to a grammar for that syntax, and translates what the model writes into JSON.
"""

import json
import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from mercury_engines import RequestError
from mercury_serve.protocol.formats import Format
from mercury_serve.text.answer import safe_length
from mercury_serve.text.grammar.lark import without
from mercury_serve.text.grammar.sandbox import compile_error
from mercury_serve.text.grammar.schemas import Schema, prepare_schema, resolve_ref

_BARE_KEY = r"[A-Za-z_][A-Za-z0-9_.$-]*"
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNENFORCED = {
    "allOf", "not", "if", "format", "prefixItems", "contains", "patternProperties", "propertyNames",
    "minProperties", "maxProperties",
}  # fmt: skip


def arguments_rule(form: Format, prefix: str, quote: str, quote_token: str) -> str:
    """Returns the name of a rule, and on further lines its definition. All names start with `prefix`."""
    schema = prepare_schema(form.value, form.param, form.is_strict)
    for is_loose in (False, True)[: 2 - form.is_strict]:
        compiler = _Compiler(schema, form, prefix, quote, is_loose)
        rules = "\n".join([compiler.rule(schema), *compiler.lines])
        # The sandbox's tokenizer lacks the token, so a character stands in for it.
        if not compile_error(f'start: {rules}\n{prefix}_quote: "\\u0001"'):
            return f"{rules}\n{prefix}_quote: {quote_token}"
    raise RequestError(f"{form.param} cannot be enforced in this model's syntax", form.param)


class _Compiler:
    """Makes a rule for each part of a schema. With `is_loose`, it leaves out the limits on strings."""

    def __init__(self, root: Schema, form: Format, prefix: str, quote: str, is_loose: bool) -> None:
        self._root, self._form, self._prefix, self._is_loose = root, form, prefix, is_loose
        self._quote, self._text = f"{prefix}_quote", without(quote)
        self._names: dict[int, str] = {}
        self._anything: Schema = {}
        self.lines: list[str] = []

    def rule(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) and schema else self._anything
        if id(schema) not in self._names:
            name = self._names[id(schema)] = f"{self._prefix}_part{len(self._names)}"
            self.lines.append(f"{name}: {' | '.join(self._alternatives(schema))}")
        return self._names[id(schema)]

    def _named(self, body: str, is_terminal: bool = False) -> str:
        name = f"{self._prefix}_{len(self.lines)}"
        self.lines.append(f"{name.upper() if is_terminal else name}: {body}")
        return name.upper() if is_terminal else name

    def _alternatives(self, schema: Schema) -> list[str]:
        if self._form.is_strict and (keywords := sorted(schema.keys() & _UNENFORCED)):
            message = f"{self._form.param}: {keywords[0]} cannot be enforced for this model; turn strict off"
            raise RequestError(message, self._form.param)
        if "$ref" in schema:
            return [self.rule(resolve_ref(self._root, schema))]
        if "const" in schema or schema.get("enum"):
            return [self._constant(value) for value in schema.get("enum") or [schema["const"]]]
        if "properties" not in schema and (parts := schema.get("anyOf") or schema.get("oneOf")):
            return [self.rule(part) for part in parts]
        kinds = schema.get("type") or ("object" if "properties" in schema else _TYPES)
        return [
            self._of_type(kind, schema) for kind in ([kinds] if isinstance(kinds, str) else kinds)
        ]

    def _of_type(self, kind: str, schema: Schema) -> str:
        if kind == "string":
            return self._string({} if self._is_loose else schema)
        if kind == "array":
            item, least, most = (
                self.rule(schema.get("items")),
                schema.get("minItems", 0),
                schema.get("maxItems"),
            )
            items = f'{item} ("," {item}){{{max(0, int(least) - 1)},{"" if most is None else int(most) - 1}}}'
            items = item if most == 1 else items
            return '"[" "]"' if most == 0 else f'"[" ({items}){"" if least else "?"} "]"'
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        limits = {name: schema[name] for name in _NUMBER_KEYWORDS if name in schema}
        leaf = {"type": kind, **limits, "x-guidance": {"whitespace_flexible": False}}
        return self._named(f"%json {json.dumps(leaf)}")

    def _string(self, schema: Schema) -> str:
        terms = [self._text]
        if schema.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        if pattern := schema.get("pattern"):
            lead = "" if pattern.startswith("^") else "(?s:.*)"
            end = "" if pattern.endswith("$") else "(?s:.*)"
            inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "d")
            terms.append(f"/{lead}(?:{inner}){end}/")
        return f"{self._quote} {self._named(' & '.join(terms), is_terminal=True)} {self._quote}"

    def _members(self, schema: Schema) -> str:
        """Listed keys come in alphabetical order, in which the model's template writes them."""
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        listed = dict.fromkeys(required, others) | schema.get("properties", {})
        if not listed:
            member = f'/{_BARE_KEY}/ ":" {self.rule(others)}'
            return "" if others is False else f'({member} ("," {member})*)?'
        first = rest = ""  # What may follow if no member has been written yet, and if one has.
        for key in sorted(listed, key=str.lower, reverse=True):
            member = self._named(f'{self._key(key)} ":" {self.rule(listed[key])}')
            is_required = key in required
            skipped = "" if is_required else " | " + (first or '""')
            first = self._named(f"{member} {rest}{skipped}")
            rest = self._named(f'("," {member}){"" if is_required else "?"} {rest}')
        return first

    def _key(self, key: str) -> str:
        if not re.fullmatch(_BARE_KEY, key):
            return self._constant(key)
        return json.dumps(key)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {json.dumps(value, ensure_ascii=False) if value else ''} {self._quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f'{self._key(key)} ":" {self._constant(value[key])}' for key in value)
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return json.dumps(json.dumps(value))


class Translator(NamedTuple):
    """The state of a translation into JSON, which may stop and go on at any character."""

    open_brackets: str = ""
    place: str = "value"
    """`value`, `string`, `key` or `before_key`."""

    def translate(self, text: str, quote: str) -> "tuple[str, str, Translator]":
        """Returns the JSON, the text that is left, and the next state. It stops after the outer bracket."""
        brackets, place = self
        written, at, end = "", 0, safe_length(text, [quote])
        while at < end:
            is_quote = text.startswith(quote, at)
            character, at = text[at], at + (len(quote) if is_quote else 1)
            if is_quote:
                written, place = written + '"', "value" if place == "string" else "string"
            elif place == "string":
                written += json.dumps(character, ensure_ascii=False)[1:-1]
            elif place == "key" and character == ":":
                written, place = written + '":', "value"
            elif place != "value" and character != "}":
                written += f'"{character}' if place == "before_key" else character
                place = "key"
            else:
                written += character
                if character in "}]":
                    brackets = brackets[:-1]
                elif character in "{[":
                    brackets += character
                place = "before_key" if character in "{," and brackets.endswith("{") else "value"
                if not brackets:
                    break
        return written, text[at:], Translator(brackets, place)
