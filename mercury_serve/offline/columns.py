"""The columns in which a row's answer is given, with their Arrow types."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pyarrow

from mercury_engines.sampling import RUNGS
from mercury_serve.offline.rows import Json, Outcome
from mercury_serve.offline.task import RowTask
from mercury_serve.offline.values import as_text

TEXT = pyarrow.string()
_SCALARS = {
    "string": TEXT,
    "integer": pyarrow.int64(),
    "number": pyarrow.float64(),
    "boolean": pyarrow.bool_(),
}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_COMMON = {
    "response": TEXT,
    "finish_reason": TEXT,
    "prompt_tokens": pyarrow.int64(),
    "completion_tokens": pyarrow.int64(),
    "choices": TEXT,
    "error": TEXT,
    "quality": TEXT,
}


class AnswerColumns:
    """The columns that a task adds. One whose name is taken gets the prefix `mercury_`."""

    def __init__(self, task: RowTask, taken: Collection[str]) -> None:
        names, root = {name.lower() for name in taken}, task.answer_schema or {}
        properties = _resolved(root, root).get("properties")
        own = properties.items() if isinstance(properties, dict) else ()
        self._properties = {name: _arrow_type(each, root) for name, each in own}
        labels = {"label": TEXT, "probability": pyarrow.float64()} if task.labels else {}
        self._fixed = labels | {
            n: t for n, t in _COMMON.items() if task.generates or n in ("prompt_tokens", "error")
        }

        def unused(name: str) -> str:
            while name.lower() in names:
                name = f"mercury_{name}"
            names.add(name.lower())
            return name

        # The fixed names are claimed first, so that `error` means the same in every job. Only `quality`
        # gives way to a property, since schemas often ask for one of that name.
        fixed = {name: unused(name) for name in self._fixed if name != "quality"}
        columns = [(unused(name), kind) for name, kind in self._properties.items()]
        columns += [(fixed.get(name) or unused(name), kind) for name, kind in self._fixed.items()]
        self.schema = pyarrow.schema(columns)
        self._names: list[str] = self.schema.names

    def of(self, outcome: Outcome, place: str = "") -> Json:
        found, extracted = _values(outcome, place), {}
        if self._properties and found.get("response"):
            with suppress(ValueError):  # With `echo`, the prompt comes first.
                extracted = json.loads(found["response"])
        given = extracted if isinstance(extracted, dict) else {}
        values = [_fitted(given.get(name), kind) for name, kind in self._properties.items()]
        return dict(zip(self._names, [*values, *map(found.get, self._fixed)], strict=True))


def arrow_table(records: list[Json], schema: Any) -> Any:
    """A text column takes any value, as JSON if it is not a string."""

    def values(column: Any) -> list[Any]:
        cells = (record.get(column.name) for record in records)
        return list(map(as_text, cells) if column.type == TEXT else cells)

    return pyarrow.Table.from_arrays(
        [pyarrow.array(values(c), c.type) for c in schema], schema=schema
    )


def with_columns(table: Any, records: list[Json], schema: Any) -> Any:
    columns = table.columns + arrow_table(records, schema).columns
    return pyarrow.Table.from_arrays(columns, schema=pyarrow.schema([*table.schema, *schema]))


def _values(outcome: Outcome, place: str) -> Json:
    """`choices` is set only if `response` would leave something out."""
    body = outcome.body
    if outcome.failed:
        return {"error": ": ".join(filter(None, [place, body["error"]["message"]]))}
    values = {name: outcome.usage[name] for name in ("prompt_tokens", "completion_tokens")}
    for answer in body.get("answers", ())[:1]:
        values |= {"label": answer.get("choice"), "probability": answer.get("confidence")}
    report = body.get("denoising", {})
    rungs = report.get("tokens_by_quality") or report.get("steps_by_quality", {})
    values["quality"] = next((rung for rung in reversed(RUNGS) if rungs.get(rung)), None)
    values["response"], values["finish_reason"] = text_and_reason(body)
    first, *others = choices = body.get("choices") or [{}]
    extras = first.get("message", {}).keys() & {"tool_calls", "function_call", "reasoning"}
    has_more = (
        others or extras or any(map(first.get, ("logprobs", "code_checks", "prompt_logprobs")))
    )
    return values | {"choices": choices if has_more else None}


def text_and_reason(body: Json) -> tuple[Any, str | None]:
    """A reply of another API than chats and completions is given whole."""
    if "choices" not in body:
        return body, None
    first = body["choices"][0]
    return first.get("message", {}).get("content", first.get("text")), first["finish_reason"]


def _resolved(schema: Any, root: Json) -> Json:
    """Follows one reference within the schema, and drops the alternative `null`."""
    if not isinstance(schema, dict):
        return {}
    ways = [
        each
        for each in schema.get("anyOf") or schema.get("oneOf") or ()
        if each != {"type": "null"}
    ]
    target: Any = ways[0] if len(ways) == 1 else schema
    if isinstance(target, dict) and str(path := target.get("$ref")).startswith("#/"):
        target = root
        for name in str(path).split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}


def _arrow_type(schema: Any, root: Json, is_item: bool = False) -> Any:
    schema = _resolved(schema, root)
    declared = schema.get(
        "type", [_JSON_TYPES.get(type(v)) for v in schema.get("enum", ()) if v is not None]
    )
    kinds = set(declared if isinstance(declared, list) else [declared]) - {"null"}
    if kinds == {"array"} and not is_item:
        item = _arrow_type(schema.get("items"), root, is_item=True)
        return pyarrow.list_(item) if item else TEXT
    scalar = _SCALARS.get(kinds.pop()) if len(kinds) == 1 else None
    return scalar or (None if is_item else TEXT)


def _fitted(value: Any, kind: Any) -> Any:
    """A number too large for its column is left out. `response` still has it."""
    try:
        return value if kind == TEXT else pyarrow.scalar(value, kind).as_py()
    except (pyarrow.ArrowException, OverflowError, TypeError):
        return None
