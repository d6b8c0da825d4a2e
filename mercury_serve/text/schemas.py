"""Checks a request's JSON Schema, and prepares it for llguidance."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for

from mercury_engines import RequestError

Schema = dict[str, Any]

# Unbounded, a model can fill its answer with it.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
# The check names a fault more exactly than llguidance does, but holds the interpreter for too long beyond this.
_CHECKED_BYTES = 8192
# `multipleOf` costs a state for each remainder: 10 s of compiling for a million.
_LARGEST_STEP = 10_000
_ONE = ("items", "additionalProperties", "additionalItems", "contains", "not", "if", "then", "else")
_MANY = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_COMBINING = {"anyOf", "oneOf", "$ref"}
_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def prepared(given: Schema | str, param: str) -> Schema:
    """A copy in which an object that lists its properties gets no others, unless it says so."""
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given))
        encoded = json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
        if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
            raise ValueError("it must be an object, and its $schema a string")
        if len(encoded) <= _CHECKED_BYTES:
            dialect: Any = validator_for(schema, Draft202012Validator)
            dialect.check_schema(schema, format_checker=None)  # Patterns are not Python's to judge.
    except SchemaError as error:
        place = "".join(f"/{part}" for part in error.absolute_path) or "/"
        message = f"{param} is not a valid schema at {place:.200}: {error.message:.300}"
        raise RequestError(message, param) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not a valid schema: {error}", param) from None
    parts = [part for _, part in _parts(schema)]
    for part in parts:
        part.pop("x-guidance", None)  # Its options could switch checks off.
    _limit_steps(schema, param)
    if not any(map(_is_merged, parts)):
        for part in parts:
            listed = part.get("properties")
            if listed and not part.keys() & _ABOUT_OTHER_KEYS and _lists_required(part):
                part["additionalProperties"] = False
    return schema | {"x-guidance": _OPTIONS}


def _lists_required(part: Schema) -> bool:
    required, listed = part.get("required", []), part["properties"]
    is_sound = isinstance(required, list) and isinstance(listed, dict)
    return is_sound and all(str(name) in listed for name in required)


def _is_merged(part: Schema) -> bool:
    """Whether several schemas describe one object, so that none knows all of its keys."""
    combining = part.keys() & _COMBINING
    return (
        "allOf" in part
        or len(combining) > 1
        or bool(combining and part.keys() & {"properties", "required", *_ABOUT_OTHER_KEYS})
    )


def place_of(schema: Schema, error: str) -> str:
    """Where the keyword, format, pattern or reference is that llguidance's error quotes."""
    error = error.partition("\n   1 |")[0]  # The grammar's source follows.
    for path, part in _parts(schema):
        keywords = (f'"{name}"' for name in part if "Unimplemented" in error)
        values = (
            part[name] for name in ("format", "pattern", "$ref") if isinstance(part.get(name), str)
        )
        if any(text and text in error for text in (*keywords, *values)):
            return f" at {path or '/'}"
    return ""


def _parts(schema: Any, path: str = "") -> Iterator[tuple[str, Schema]]:
    if not isinstance(schema, dict):
        return
    yield path, schema
    for name, value in schema.items():
        if name in _NAMED and isinstance(value, dict):
            children = {f"{name}/{key}": child for key, child in value.items()}
        elif name in _MANY and isinstance(value, list):
            children = {f"{name}/{index}": child for index, child in enumerate(value)}
        else:
            children = {name: value} if name in _ONE else {}
        for step, child in children.items():
            yield from _parts(child, f"{path}/{step}")


def _limit_steps(schema: Schema, param: str) -> None:
    """Looks everywhere, since a `$ref` can make a schema of any object. Steps may be intersected."""
    steps, unseen, product = set(), [schema], 1
    while unseen:
        value: Any = unseen.pop()
        if isinstance(value, dict) and isinstance(step := value.get("multipleOf"), int | float):
            steps.add(abs(Decimal(str(step))))
        if isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value
    for step in steps:
        digits = int(step.scaleb(-min(0, int(step.as_tuple().exponent))))
        product *= max(1, digits)
        if digits > _LARGEST_STEP or product > 10 * _LARGEST_STEP:
            raise RequestError(
                f"{param}: multipleOf is too fine or too large; its digits may come to {_LARGEST_STEP}",
                param,
            )
