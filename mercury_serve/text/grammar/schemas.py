"""Checks a request's JSON Schema, and prepares it for llguidance."""

import copy
import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, SchemaError
from jsonschema.validators import validator_for

from mercury_engines import RequestError

Schema = dict[str, Any]

# White space is limited, since a model could otherwise fill its whole answer with it.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
# jsonschema's errors are more exact than llguidance's, but beyond this size it holds the GIL too long.
_MAX_CHECKED_BYTES = 8192
# `multipleOf` costs a state for each remainder: 10 s of compiling for a million.
_MAX_STEP = 10_000
# The keywords whose value is one schema, a list of schemas, or schemas by name.
_ONE = ("items", "additionalProperties", "additionalItems", "contains", "not", "if", "then", "else")
_MANY = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_COMBINING = {"anyOf", "oneOf", "$ref"}
MAX_DEPTH = 128
_STRUCTURE = {
    "type", "properties", "required", "items", "enum", "const", "anyOf", "$ref", "$defs", "definitions",
    "additionalProperties", "x-guidance",
}  # fmt: skip
_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def prepare_schema(given: Schema | str, param: str, is_strict: bool = True) -> Schema:
    """Returns a checked copy, in which an object that lists properties allows no others unless it says so."""
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given))
        encoded = json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
        if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
            raise ValueError("it must be an object, and its $schema a string")
        _limit_depth(schema, param)
        if len(encoded) <= _MAX_CHECKED_BYTES:
            dialect: Any = validator_for(schema, _likeliest_dialect(schema))
            dialect.check_schema(schema, format_checker=None)  # Patterns are not Python's dialect.
    except RequestError:
        raise
    except SchemaError as error:
        place = "".join(f"/{part}" for part in error.absolute_path) or "/"
        message = f"{param} is not a valid schema at {place:.200}: {error.message:.300}"
        raise RequestError(message, param) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not a valid schema: {error}", param) from None
    parts = [part for _, part in _subschemas(schema)]
    for part in parts:
        part.pop("x-guidance", None)  # A caller could use llguidance's options to turn checks off.
    _limit_multiples(schema, param, is_strict)
    if not any(map(_is_merged, parts)):
        for part in parts:
            listed = part.get("properties")
            if listed and not part.keys() & _ABOUT_OTHER_KEYS and _lists_required(part):
                part["additionalProperties"] = False
    return schema | {"x-guidance": _OPTIONS}


def looser_schemas(schema: Schema, compiles: Callable[[Schema], bool]) -> Iterator[Schema]:
    """Yields two fallbacks: the schema without what the compiler cannot enforce, then only its structure."""
    options = _OPTIONS | {"lenient": True, "coerce_one_of": True}
    schema = copy.deepcopy(schema) | {"x-guidance": options}
    is_usable = cache(lambda pattern: compiles({"type": "string", "pattern": pattern}))
    parts = [part for _, part in _subschemas(schema)]
    for part in parts:
        if isinstance(part.get("pattern"), str) and not is_usable(part["pattern"]):
            del part["pattern"]
        patterns = part.get("patternProperties")
        if isinstance(patterns, dict) and not all(map(is_usable, patterns)):
            del part["patternProperties"]
            part.pop("additionalProperties", None)
        if "$ref" in part and resolve_ref(schema, part) is None:
            del part["$ref"]
    yield schema
    for part in [part for _, part in _subschemas(schema)]:
        if "oneOf" in part:
            part["anyOf"] = part["oneOf"]
        if part.keys() & {"patternProperties", "allOf", "prefixItems"}:
            part.pop("additionalProperties", None)
            part.pop("items", None)
        for name in part.keys() - _STRUCTURE:
            del part[name]
    yield schema


def resolve_ref(root: Schema, part: Schema) -> Schema | None:
    """Returns the schema that the part's `$ref` points at, if that is in this document."""
    reference = part.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return found if isinstance(found, dict) else {}


def with_dialect(schema: Schema) -> Schema:
    """Returns the schema with a `$schema` that jsonschema knows."""
    dialect: Any = validator_for(schema, _likeliest_dialect(schema))
    return schema | {"$schema": dialect.ID_OF(dialect.META_SCHEMA)}


def _likeliest_dialect(schema: Schema) -> Any:
    """Guesses the dialect of a schema that names none. OpenAPI's and zod's converters write older ones."""
    parts = [part for _, part in _subschemas(schema)]
    bounds = (part.get(name) for part in parts for name in ("exclusiveMinimum", "exclusiveMaximum"))
    if any(isinstance(bound, bool) for bound in bounds):
        return Draft4Validator
    has_tuples = any(isinstance(part.get("items"), list) for part in parts)
    return Draft7Validator if has_tuples else Draft202012Validator


def _limit_depth(schema: Schema, param: str) -> None:
    """Refuses a schema that nests too deeply. A `$ref` counts as a level, unless it closes a cycle."""
    heights: dict[int, int] = {}

    def height(part: Schema, depth: int) -> int:
        if id(part) not in heights and depth <= MAX_DEPTH:
            heights[id(part)] = 0
            below = [child for _, child in _children(part)] + [resolve_ref(schema, part)]
            heights[id(part)] = 1 + max((height(c, depth + 1) for c in below if c), default=0)
        return heights.get(id(part), 1)

    if height(schema, 1) > MAX_DEPTH:
        fault = f"is nested more than {MAX_DEPTH} levels deep, counting those behind a $ref"
        raise RequestError(f"{param} {fault}", param, "request_too_deep")


def _lists_required(part: Schema) -> bool:
    required, listed = part.get("required", []), part["properties"]
    is_sound = isinstance(required, list) and isinstance(listed, dict)
    return is_sound and all(str(name) in listed for name in required)


def _is_merged(part: Schema) -> bool:
    """Whether several schemas describe one object, so that none of them knows all of its keys."""
    combining = part.keys() & _COMBINING
    describes_keys = part.keys() & {"properties", "required", *_ABOUT_OTHER_KEYS}
    return "allOf" in part or len(combining) > 1 or bool(combining and describes_keys)


def error_location(schema: Schema, error: str) -> str:
    """Returns " at PATH" for the keyword, format, pattern or reference that llguidance's error quotes."""
    error = error.partition("\n   1 |")[0]  # The grammar's source follows.
    for path, part in _subschemas(schema):
        keywords = (f'"{name}"' for name in part if "Unimplemented" in error)
        values = (part.get(name) for name in ("format", "pattern", "$ref"))
        if any(isinstance(text, str) and text and text in error for text in (*keywords, *values)):
            return f" at {path or '/'}"
    return ""


def _subschemas(schema: Schema, path: str = "") -> Iterator[tuple[str, Schema]]:
    yield path, schema
    for step, child in _children(schema):
        yield from _subschemas(child, f"{path}/{step}")


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for name, value in schema.items():
        if name in _NAMED and isinstance(value, dict):
            children = {f"{name}/{key}": child for key, child in value.items()}
        elif name in _MANY and isinstance(value, list):
            children = {f"{name}/{index}": child for index, child in enumerate(value)}
        else:
            children = {name: value} if name in _ONE else {}
        yield from ((step, child) for step, child in children.items() if isinstance(child, dict))


def _limit_multiples(schema: Schema, param: str, is_strict: bool) -> None:
    """Limits each `multipleOf`, and their product, since the compiler may have to intersect them.

    It searches the whole document, because a `$ref` can make a schema of any object.
    """
    steps: dict[Decimal, list[Schema]] = {}
    stack, product = [schema], 1
    while stack:
        value: Any = stack.pop()
        if isinstance(value, dict) and isinstance(step := value.get("multipleOf"), int | float):
            steps.setdefault(abs(Decimal(str(step))), []).append(value)
        if isinstance(value, dict | list):
            stack += value.values() if isinstance(value, dict) else value
    for step, holders in steps.items():
        digits = int(step.scaleb(-min(0, int(step.as_tuple().exponent))))
        if digits <= _MAX_STEP and product * digits <= 10 * _MAX_STEP:
            product *= max(1, digits)
        elif not is_strict:
            for holder in holders:
                del holder["multipleOf"]
        else:
            raise RequestError(
                f"{param}: multipleOf is too fine or too large; its digits may come to {_MAX_STEP}",
                param,
            )
