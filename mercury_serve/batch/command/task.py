"""What a job asks of every row, and the columns in which it gives the answers."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow

from mercury_engines import MercuryError, RequestError
from mercury_engines.sampling import RUNGS
from mercury_serve.batch.command.column_types import TEXT
from mercury_serve.batch.command.fields import (
    DECISION_FIELDS,
    DECISIONS,
    FORMATS,
    own_fields,
    with_job_fields,
)
from mercury_serve.batch.command.values import as_text
from mercury_serve.offline.rows import Json, Outcome, RowRequest
from mercury_serve.protocol.decisions import Question
from mercury_serve.protocol.errors import ApiError, bad_row
from mercury_serve.text.grammar.schema_check import SchemaCheck

_QUESTION = "Which of these does the user's text fit best?"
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


Choice = str | bool | Mapping[str, Any]
Choices = Sequence[Choice] | Mapping[str, str]
"""Labels, objects with a `value` and a `description`, or a mapping from each label to its description."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """With `choices` alone, a row gets a label and no text. With a schema too, it gets both."""

    fields: Json = field(default_factory=dict)
    """Request fields, for the rows that lack them."""
    schema: Json | None = None
    choices: Choices = ()
    question: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.choices, str | bytes) or not isinstance(self.choices, Collection):
            raise RequestError("choices must be a list, or a mapping to descriptions", "choices")
        if self.question and not self._listed:
            raise MercuryError("--question needs --choices")
        if self._listed:
            try:
                Question.parse(self._question)
            except ApiError as error:
                raise error.as_request_error() from None
        if not isinstance(self.schema, dict | None):
            raise MercuryError("a JSON schema must be an object")
        if self.schema is not None and (others := sorted(self.fields.keys() & FORMATS)):
            raise MercuryError(f"give a JSON schema or {others[0]}, not both")

    @property
    def identity(self) -> Json:
        given = {"json_schema": self.schema, "choices": self._listed, "question": self.question}
        return self.fields | {name: value for name, value in given.items() if value}

    @property
    def labels(self) -> bool:
        return bool(self._listed)

    @property
    def generates(self) -> bool:
        return self.schema is not None or not self.labels

    @cached_property
    def answer_schema(self) -> Json | None:
        """The schema, without OpenAI's `{"name", "schema"}` around it, which would allow any answer."""
        found = self.schema
        for name in ("json_schema", "schema"):
            if found and isinstance(found.get(name), dict) and "properties" not in found:
                found = found[name]
        return found

    def unused(self, names: Iterable[str]) -> list[str]:
        """Returns those of the request fields that cannot affect this task."""
        return [] if self.generates else sorted(set(names) - DECISION_FIELDS)

    @cached_property
    def _listed(self) -> list[Choice]:
        if isinstance(self.choices, Mapping):
            return [{"value": value, "description": text} for value, text in self.choices.items()]
        return list(self.choices)

    @cached_property
    def _question(self) -> Json:
        choices = [dict(c) if isinstance(c, Mapping) else {"value": c} for c in self._listed]
        return {"type": "choice", "instructions": self.question or _QUESTION, "choices": choices}

    def requests(self, row: RowRequest) -> list[RowRequest]:
        """Returns a row's requests: the one that generates, and then the one that decides."""
        filled = with_job_fields(row, self.fields)
        if row.url == DECISIONS:
            return [filled]
        requests = [self._shaped(filled)] if self.generates else []
        return [*requests, self._decision(filled.body)] if self.labels else requests

    def _shaped(self, row: RowRequest) -> RowRequest:
        """`strict` would refuse what no grammar enforces. Without it, the finished answer is checked."""
        if self.schema is None:
            return row
        if others := sorted(row.body.keys() & FORMATS):
            raise bad_row(f"{others[0]} cannot be combined with the job's JSON schema", others[0])
        form = {"type": "json_schema", "json_schema": {"schema": self.answer_schema}}
        return RowRequest(row.url, row.body | {"response_format": form})

    def _decision(self, body: Json) -> RowRequest:
        turns = body.get("messages", body.get("prompt"))
        if self.generates and isinstance(
            turns, list
        ):  # The system prompt is for the other request.
            turns = [t for t in turns if not (isinstance(t, dict) and t.get("role") == "system")]
        passed = {name: body[name] for name in body.keys() & DECISION_FIELDS}
        return RowRequest(DECISIONS, passed | {"input": turns, "questions": [self._question]})

    def is_repeatable(self, row: RowRequest, model_defaults: Json) -> bool:
        """Whether an equal row would get an equal answer."""
        own = self.fields | own_fields(row.body)
        body = ({} if "preset" in own else model_defaults) | own
        is_greedy = 0 in (body.get("temperature"), body.get("top_p")) or body.get("top_k") == 1
        return row.url == DECISIONS or not self.generates or is_greedy or "seed" in body

    def breaks_schema(self, outcome: Outcome) -> bool:
        """Checks an answer from a journal that was written before answers were checked."""
        if self.answer_schema is None or outcome.failed:
            return False
        check = SchemaCheck(True, self.answer_schema, {})
        return check.fault(_text_and_reason(outcome.body)[0] or "", ()) is not None

    def joined(self, outcomes: list[Outcome]) -> Outcome:
        """Makes one outcome of those of a row's requests."""
        first, last = outcomes[0], outcomes[-1]
        if failure := next((each for each in outcomes if each.failed), None):
            return failure
        if self.labels and last.body["answers"][0]["type"] == "refusal":
            return Outcome.of(bad_row("the content filter refused the row", code="content_filter"))
        if first is last:
            return first
        usage = first.usage | {
            "prompt_tokens": first.usage["prompt_tokens"] + last.usage["prompt_tokens"]
        }
        return Outcome(200, first.body | {"answers": last.body["answers"], "usage": usage})


class AnswerColumns:
    """The columns that a task adds. One whose name is taken gets the prefix `mercury_`."""

    def __init__(self, task: Task, taken: Collection[str]) -> None:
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
    values["response"], values["finish_reason"] = _text_and_reason(body)
    first, *others = choices = body.get("choices") or [{}]
    extras = first.get("message", {}).keys() & {"tool_calls", "function_call", "reasoning"}
    has_more = (
        others or extras or any(map(first.get, ("logprobs", "code_checks", "prompt_logprobs")))
    )
    return values | {"choices": choices if has_more else None}


def _text_and_reason(body: Json) -> tuple[Any, str | None]:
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
