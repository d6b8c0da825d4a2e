"""Applies a glossary to the string values of a JSON answer, except those that its schema fixes."""

import json
import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from mercury_serve.text.grammar.schemas import Schema, resolve_ref
from mercury_serve.text.terms.glossary import GlossaryRewriter, Spellings

Path = tuple[str | int, ...]

_FIXING_KEYWORDS = {"enum", "const", "pattern", "format", "contentEncoding"}


@dataclass
class JsonRewriter:
    """Applies a glossary to one stream of JSON, which the grammar keeps valid. A copy is independent."""

    spellings: Spellings
    schema: Schema
    _path: Path = ()
    _expects_key: bool = False
    _in_string: bool = False
    _escape: str = ""
    _string: str = ""
    """Collects a key, or a value that must be complete before its length can be checked."""
    _rewriter: GlossaryRewriter | None = None
    _lengths: tuple[float, float] | None = None

    def __copy__(self) -> "JsonRewriter":
        return replace(self, _rewriter=copy(self._rewriter))

    @property
    def held(self) -> str:
        return self._escape + (self._string + self._rewriter.held if self._rewriter else "")

    def push(self, text: str, final: bool = False) -> str:
        written = "".join(self._inside(c) if self._in_string else self._outside(c) for c in text)
        if final and self._rewriter:
            written += self._end_value() + self._escape
        return written

    def _outside(self, character: str) -> str:
        *parent, last = self._path or [""]
        if character == '"':
            self._in_string, self._string = True, ""
            if not self._expects_key:
                self._begin_value()
        elif character in "{[":
            self._expects_key = character == "{"
            self._path += ("" if self._expects_key else 0,)
        elif character in "}]":
            self._path, self._expects_key = tuple(parent), False
        elif character == "," and isinstance(last, int):
            self._path = (*parent, last + 1)
        elif character in ",:":
            self._expects_key = character == ","
        return character

    def _inside(self, character: str) -> str:
        if character == '"' and not self._escape:
            self._in_string = False
            if self._expects_key:
                self._path = (*self._path[:-1], self._string)
            return self._end_value() + character
        raw = self._escape + character
        if raw[0] == "\\" and len(raw) < (6 if raw[1:2] == "u" else 2):
            self._escape = raw
            return ""
        self._escape, plain = "", json.loads(f'"{raw}"') if raw[0] == "\\" else raw
        if self._rewriter and not self._lengths:
            return _escaped(self._rewriter.push(plain))
        if self._rewriter or self._expects_key:
            self._string += plain
        return "" if self._rewriter else raw

    def _begin_value(self) -> None:
        levels = list(_schemas_along(self.schema, self._path))
        if any(part.keys() & _FIXING_KEYWORDS for parts in levels for part in parts):
            return
        shortest = max((part.get("minLength", 0) for part in levels[-1]), default=0)
        longest = min((part.get("maxLength", math.inf) for part in levels[-1]), default=math.inf)
        self._rewriter = GlossaryRewriter(self.spellings)
        self._lengths = (shortest, longest) if shortest or longest < math.inf else None

    def _end_value(self) -> str:
        rewriter, self._rewriter = self._rewriter, None
        if rewriter is None:
            return ""
        text = rewriter.push(self._string, final=True)
        fits = not self._lengths or self._lengths[0] <= len(text) <= self._lengths[1]
        return _escaped(text if fits else self._string)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()


def _schemas_along(root: Schema, path: Path) -> Iterator[list[Schema]]:
    """Yields all the schemas that may apply, first to the whole answer and then at each step of `path`."""
    yield (parts := _with_branches(root, [root]))
    for step in path:
        children = [child for part in parts for child in _child_schemas(part, step)]
        yield (parts := _with_branches(root, children))


def _with_branches(root: Schema, stack: list[Any]) -> list[Schema]:
    found: dict[int, Schema] = {}
    while stack:
        if isinstance(part := stack.pop(), dict) and id(part) not in found:
            found[id(part)] = part
            stack += [each for name in ("anyOf", "oneOf", "allOf") for each in part.get(name, ())]
            stack.append(resolve_ref(root, part))
    return list(found.values())


def _child_schemas(part: Schema, step: str | int) -> list[Any]:
    if isinstance(step, str):
        own = part.get("properties", {}).get(step, part.get("additionalProperties"))
        return [own, *part.get("patternProperties", {}).values()]
    items = part.get("items")
    leading = items if isinstance(items, list) else part.get("prefixItems", [])
    return leading[step : step + 1] or [items, part.get("additionalItems")]
