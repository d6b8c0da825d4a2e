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
MOST_DEPTH = 128
_STRUCTURE = {
    "type", "properties", "required", "items", "enum", "const", "anyOf", "$ref", "$defs", "definitions",
    "additionalProperties", "x-guidance",
}  # fmt: skip
_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def prepared(given: Schema | str, param: str, is_strict: bool = True) -> Schema:
    """A copy in which an object that lists its properties gets no others, unless it says so."""
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given))
        encoded = json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
        if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
            raise ValueError("it must be an object, and its $schema a string")
        _limit_depth(schema, param)
        if len(encoded) <= _CHECKED_BYTES:
            dialect: Any = validator_for(schema, _likeliest_dialect(schema))
            dialect.check_schema(schema, format_checker=None)  # Patterns are not Python's to judge.
    except RequestError:
        raise
    except SchemaError as error:
        place = "".join(f"/{part}" for part in error.absolute_path) or "/"
        message = f"{param} is not a valid schema at {place:.200}: {error.message:.300}"
        raise RequestError(message, param) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not a valid schema: {error}", param) from None
    parts = [part for _, part in _parts(schema)]
    for part in parts:
        part.pop("x-guidance", None)  # Its options could switch checks off.
    _limit_steps(schema, param, is_strict)
    if not any(map(_is_merged, parts)):
        for part in parts:
            listed = part.get("properties")
            if listed and not part.keys() & _ABOUT_OTHER_KEYS and _lists_required(part):
                part["additionalProperties"] = False
    return schema | {"x-guidance": _OPTIONS}


def loosened(schema: Schema, compiles: Callable[[Schema], bool]) -> Iterator[Schema]:
    """The schema less what the compiler cannot enforce, and then less all but its structure."""
    schema = copy.deepcopy(schema) | {
        "x-guidance": _OPTIONS | {"lenient": True, "coerce_one_of": True}
    }
    is_usable = cache(lambda pattern: compiles({"type": "string", "pattern": pattern}))
    parts = [part for _, part in _parts(schema)]
    for part in parts:
        if isinstance(part.get("pattern"), str) and not is_usable(part["pattern"]):
            del part["pattern"]
        if isinstance(patterns := part.get("patternProperties"), dict) and not all(
            map(is_usable, patterns)
        ):
            del part["patternProperties"]
            part.pop("additionalProperties", None)
        if "$ref" in part and referent(schema, part) is None:
            del part["$ref"]
    yield schema
    for part in [part for _, part in _parts(schema)]:
        if "oneOf" in part:
            part["anyOf"] = part["oneOf"]
        if part.keys() & {"patternProperties", "allOf", "prefixItems"}:
            part.pop("additionalProperties", None)
            part.pop("items", None)
        for name in part.keys() - _STRUCTURE:
            del part[name]
    yield schema


def referent(root: Schema, part: Schema) -> Schema | None:
    """What the part's `$ref` points at, if that is in this document."""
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


def _likeliest_dialect(schema: Schema) -> Any:
    """For one that names none. OpenAPI's and zod's converters write the older forms."""
    parts = [part for _, part in _parts(schema)]
    if any(
        isinstance(p.get(f"exclusive{end}"), bool) for p in parts for end in ("Minimum", "Maximum")
    ):
        return Draft4Validator
    return (
        Draft7Validator
        if any(isinstance(p.get("items"), list) for p in parts)
        else Draft202012Validator
    )


def _limit_depth(schema: Schema, param: str) -> None:
    """A reference counts as a level, unless it leads back to where it came from."""
    heights: dict[int, int] = {}

    def height(part: Schema, depth: int) -> int:
        if id(part) not in heights and depth <= MOST_DEPTH:
            heights[id(part)] = 0
            below = [child for _, child in _children(part)] + [referent(schema, part)]
            heights[id(part)] = 1 + max((height(c, depth + 1) for c in below if c), default=0)
        return heights.get(id(part), 1)

    if height(schema, 1) > MOST_DEPTH:
        message = (
            f"{param} is nested more than {MOST_DEPTH} levels deep, counting those behind a $ref"
        )
        raise RequestError(message, param, "request_too_deep")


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


def _parts(schema: Schema, path: str = "") -> Iterator[tuple[str, Schema]]:
    yield path, schema
    for step, child in _children(schema):
        yield from _parts(child, f"{path}/{step}")


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for name, value in schema.items():
        if name in _NAMED and isinstance(value, dict):
            children = {f"{name}/{key}": child for key, child in value.items()}
        elif name in _MANY and isinstance(value, list):
            children = {f"{name}/{index}": child for index, child in enumerate(value)}
        else:
            children = {name: value} if name in _ONE else {}
        yield from ((step, child) for step, child in children.items() if isinstance(child, dict))


def _limit_steps(schema: Schema, param: str, is_strict: bool) -> None:
    """Looks everywhere, since a `$ref` can make a schema of any object. Steps may be intersected."""
    steps: dict[Decimal, list[Schema]] = {}
    unseen, product = [schema], 1
    while unseen:
        value: Any = unseen.pop()
        if isinstance(value, dict) and isinstance(step := value.get("multipleOf"), int | float):
            steps.setdefault(abs(Decimal(str(step))), []).append(value)
        if isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value
    for step, holders in steps.items():
        digits = int(step.scaleb(-min(0, int(step.as_tuple().exponent))))
        if digits <= _LARGEST_STEP and product * digits <= 10 * _LARGEST_STEP:
            product *= max(1, digits)
        elif not is_strict:
            for holder in holders:
                del holder["multipleOf"]
        else:
            raise RequestError(
                f"{param}: multipleOf is too fine or too large; its digits may come to {_LARGEST_STEP}",
                param,
            )
