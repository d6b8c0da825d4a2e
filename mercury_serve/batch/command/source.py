"""An input file as rows: OpenAI's batch lines, or plain prompts with columns of their own."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from mercury_serve.batch.command.tables import Record, csv_records, parquet_records
from mercury_serve.batch.lines import lines_of, objects_of, openai_row
from mercury_serve.batch.rows import Json, Request, Row, bad_row
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.parsing import parse_json
from mercury_serve.protocol.requests import ChatRequest, CompletionRequest

_PROMPTS = ("messages", "prompt")
_IDS = ("custom_id", "id")
# These would change no answer in a batch, and are likelier to be the user's own data.
_NOT_FIELDS = {
    "priority",
    "stream",
    "stream_options",
    "diffusing",
    "realtime",
    "prompts",
    "messages",
}
_FIELDS = (ChatRequest.model_fields.keys() | CompletionRequest.model_fields.keys()) - _NOT_FIELDS
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")  # 1.000 may be one, or a thousand.
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]{1,2}")
_TEXT_FIELDS = {"model", "suffix", "guided_regex"}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How plain rows become requests."""

    prompt_column: str | None = None
    keep_columns: tuple[str, ...] = ()
    system: str | None = None
    raw: bool = False


@dataclass
class Source:
    path: Path
    suffix: str
    layout: Layout
    longest: int
    fields_used: set[str] = field(default_factory=set)
    """The columns that were read as request fields."""

    @cached_property
    def kind(self) -> str:
        with self.path.open("rb") as file:
            if file.read(4) == b"PAR1" or self.suffix == ".parquet":
                return "parquet"
        if self.suffix in (".csv", ".tsv"):
            return "csv"
        top = (raw for _, raw in islice(objects_of(self._lines()), 100) if isinstance(raw, dict))
        names = [set(map(str.lower, raw)) for raw in top]
        is_openai = any(
            "body" in each and each & {"url", "custom_id"} and each.isdisjoint(self._wanted)
            for each in names
        )
        return "openai" if is_openai else "jsonl"

    def rows(self) -> Iterator[Row]:
        if self.kind == "openai":
            return (openai_row(*line) for line in objects_of(self._lines()))
        return map(self._plain_row, self._records())

    @cached_property
    def _wanted(self) -> tuple[str, ...]:
        return (
            (self.layout.prompt_column.strip().lower(),) if self.layout.prompt_column else _PROMPTS
        )

    @cached_property
    def _fields(self) -> set[str]:
        return _FIELDS - {_plain(name) for name in (*self.layout.keep_columns, *self._wanted)}

    def _lines(self) -> Iterator[str | ApiError]:
        with self.path.open("rb") as file:
            yield from lines_of(file, self.longest)

    def _records(self) -> Iterator[Record]:
        if self.kind == "parquet":
            return parquet_records(self.path)
        if self.kind == "csv":
            return csv_records(self._lines(), self._wanted, self.longest)
        objects = objects_of(self._lines())
        return (
            (line, {}, raw) if isinstance(raw, ApiError) else (line, raw, None)
            for line, raw in objects
        )

    def _plain_row(self, record: Record) -> Row:
        line, columns, fault = record
        given = {_plain(name): value for name, value in columns.items() if not _is_blank(value)}
        own_ids = (
            name
            for name in _IDS
            if name in given and name not in map(_plain, self.layout.keep_columns)
        )
        row_id = next((str(given[name]).strip() for name in own_ids), None)
        try:
            return Row(line, row_id, fault or self._request(given), columns)
        except ApiError as error:
            return Row(line, row_id, error, columns)

    def _request(self, given: Json) -> Request:
        column = next(filter(given.__contains__, map(_plain, self._wanted)), None)
        if column is None:
            raise bad_row(f"the row has no {' or '.join(self._wanted)}", "prompt")
        names = given.keys() & self._fields
        self.fields_used |= names
        body = {name: self._value(name, given[name]) for name in names}
        prompt = self._value(column, given[column]) if column == "messages" else given[column]
        if self.layout.raw or "suffix" in body:
            url, body["prompt"] = "/v1/completions", prompt
        else:
            system = (
                [{"role": "system", "content": self.layout.system}] if self.layout.system else []
            )
            turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            url, body["messages"] = "/v1/chat/completions", system + turns
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise bad_row(f"a request's field must be text, a number or JSON: {error}") from None
        return Request(url, body)

    def _value(self, name: str, value: Any) -> Any:
        """A table has lists, objects and, in CSV, numbers as text. It may also turn integers into floats."""
        if self.kind != "jsonl" and isinstance(value, str) and name not in _TEXT_FIELDS:
            parsed = _from_cell(value.strip())
            if _THOUSANDS.fullmatch(value.strip()):  # It stays a float, which no count may be.
                return value if name == "stop" else parsed
            if parsed is not None and (name != "stop" or isinstance(parsed, list)):
                value = parsed
        return int(value) if isinstance(value, float) and value.is_integer() else value


def _plain(name: str) -> str:
    """`Max Tokens` is `max_tokens`."""
    return "_".join(name.lower().replace("-", " ").split())


def _from_cell(text: str) -> Any:
    """None unless it is JSON, a spreadsheet's TRUE or FALSE, or a number with a decimal comma."""
    if text.lower() in ("true", "false") or _DECIMAL_COMMA.fullmatch(text):
        text = text.lower().replace(",", ".")
    try:
        return parse_json(text.encode())
    except ApiError:
        return None


def _is_blank(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))
