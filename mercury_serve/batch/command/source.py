"""Reads an input file as rows: either OpenAI's batch lines, or plain prompts with the user's own columns."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from mercury_engines import MercuryError
from mercury_serve.batch.command.workbooks import workbook_records
from mercury_serve.batch.rows import Json, Row, RowRequest, openai_row
from mercury_serve.protocol.body import parse_json
from mercury_serve.protocol.errors import ApiError, bad_row
from mercury_serve.protocol.requests import ChatRequest, CompletionRequest
from mercury_serve.readers import NoHeaderError, Record, csv_records, jsonl_objects, lines_of

PARQUET_ROWS = 512
_PROMPTS = ("messages", "prompt")
_IDS = ("custom_id", "id")
# These fields would change no answer in a batch, so such a column is more likely the user's own data.
_NO_EFFECT = {"priority", "stream", "stream_options", "diffusing", "realtime"}
_NOT_FIELDS = _NO_EFFECT | {"prompts", "messages"}
_FIELDS = (ChatRequest.model_fields.keys() | CompletionRequest.model_fields.keys()) - _NOT_FIELDS
# Other fields (`temperature`, `order`, `model`) are everyday words, so they are data without --field-column.
_SURELY_FIELDS = {name for name in _FIELDS if "_" in name} | {"logprobs"}
_TURNS = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")  # 1.000 may be one, or a thousand.
_UNDECODED = re.compile("[\ud800-\udfff]")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]{1,2}")
_TEXT_FIELDS = {"model", "suffix", "guided_regex", "cache_salt"}


@dataclass(frozen=True, kw_only=True)
class InputLayout:
    """How plain rows become requests. The field names are stored in the job's manifest."""

    prompt_column: str | None = None
    keep_columns: tuple[str, ...] = ()
    field_columns: tuple[str, ...] = ()
    system: str | None = None
    raw: bool = False
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        for name in self.field_columns:
            if _normalise(name) not in _FIELDS:
                raise MercuryError(f"--field-column {name}: a row's request has no such field")
            if _normalise(name) in map(_normalise, self.keep_columns):
                raise MercuryError(f"{name} cannot be both a --field-column and a --keep-column")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise MercuryError(f"--encoding: there is no text encoding {self.encoding!r}") from None


@dataclass
class Source:
    """An input file, whose rows can be read any number of times. `longest` limits a row's characters."""

    path: Path
    suffix: str
    layout: InputLayout
    longest: int
    fields_used: set[str] = field(default_factory=set)
    """The columns that were read as request fields."""
    fields_ignored: set[str] = field(default_factory=set)
    """The columns that are named like request fields, but were left as data."""
    is_from_version_1: bool = False
    """In version 1, every column named like a field is one, and a line that is not UTF-8 fails only its row."""

    @cached_property
    def kind(self) -> str:
        with self.path.open("rb") as file:
            if file.read(4) == b"PAR1" or self.suffix == ".parquet":
                return "parquet"
        if self.suffix in (".xlsx", ".xlsm"):
            return "xlsx"
        if self.suffix in (".csv", ".tsv"):
            return "csv"
        top = (raw for _, raw in islice(jsonl_objects(self._lines()), 100) if isinstance(raw, dict))
        names = [set(map(str.lower, raw)) for raw in top]
        is_openai = any(
            "body" in each and each & {"url", "custom_id"} and each.isdisjoint(self._wanted)
            for each in names
        )
        return "openai" if is_openai else "jsonl"

    def rows(self) -> Iterator[Row]:
        if self.kind == "openai":
            return (openai_row(*line) for line in jsonl_objects(self._lines()))
        return map(self._plain_row, self._records())

    @cached_property
    def _wanted(self) -> tuple[str, ...]:
        column = self.layout.prompt_column
        return (column.strip().lower(),) if column else _PROMPTS

    @cached_property
    def _fields(self) -> set[str]:
        flagged = set(map(_normalise, self.layout.field_columns))
        fields = _FIELDS if self.is_from_version_1 else _SURELY_FIELDS | flagged
        return fields - {_normalise(name) for name in (*self.layout.keep_columns, *self._wanted)}

    @cached_property
    def _unflagged(self) -> set[str]:
        return (
            _FIELDS
            - self._fields
            - set(map(_normalise, (*self.layout.keep_columns, *self._wanted)))
        )

    def _lines(self) -> Iterator[str | ApiError]:
        with self.path.open("rb") as file:
            for number, line in enumerate(lines_of(file, self.longest, self.layout.encoding), 1):
                if isinstance(line, str) and not self.is_from_version_1 and _UNDECODED.search(line):
                    raise MercuryError(
                        f"line {number} is not {self.layout.encoding or 'UTF-8'}; name the file's "
                        "encoding, as with --encoding cp1252 for Excel's plain CSV"
                    )
                yield line

    def _csv_records(self) -> Iterator[Record]:
        def is_header(names: list[str]) -> bool:
            return any(name.lower() in self._wanted for name in names)

        try:
            yield from csv_records(self._lines(), is_header, self.longest)
        except NoHeaderError:
            raise MercuryError(
                f"no header has a column named {' or '.join(self._wanted)}; name it with --prompt-column"
            ) from None

    def _records(self) -> Iterator[Record]:
        if self.kind == "parquet":
            return parquet_records(self.path)
        if self.kind == "xlsx":
            return workbook_records(self.path, self._wanted, self.layout.sheet)
        if self.kind == "csv":
            return self._csv_records()
        return (
            (line, {}, raw) if isinstance(raw, ApiError) else (line, raw, None)
            for line, raw in jsonl_objects(self._lines())
        )

    def _plain_row(self, record: Record) -> Row:
        line, columns, fault = record
        given = {_normalise(name): value for name, value in columns.items() if not _is_blank(value)}
        kept = set(map(_normalise, self.layout.keep_columns))
        own_ids = (name for name in _IDS if name in given and name not in kept)
        row_id = next((str(given[name]).strip() for name in own_ids), None)
        try:
            return Row(line, row_id, fault or self._request(given), columns)
        except ApiError as error:
            return Row(line, row_id, error, columns)

    def _request(self, given: Json) -> RowRequest:
        column = next(filter(given.__contains__, map(_normalise, self._wanted)), None)
        if column is None:
            raise bad_row(f"the row has no {' or '.join(self._wanted)}", "prompt")
        names = given.keys() & self._fields
        self.fields_used |= names
        self.fields_ignored |= given.keys() & self._unflagged
        body = {name: _field_value(name, given[name]) for name in names}
        prompt = given[column] if self.layout.raw else _turns_or_text(column, given[column])
        if self.layout.raw or "suffix" in body:
            url, body["prompt"] = "/v1/completions", prompt
        else:
            turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            if self.layout.system:
                turns = [{"role": "system", "content": self.layout.system}, *turns]
            url, body["messages"] = "/v1/chat/completions", turns
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise bad_row(f"a request's field must be text, a number or JSON: {error}") from None
        return RowRequest(url, body)


def _field_value(name: str, value: Any) -> Any:
    """Parses a cell. Exports write numbers, lists and objects as text, and may write integers as floats."""
    if isinstance(value, str) and name not in _TEXT_FIELDS:
        parsed = _from_cell(value.strip())
        if _THOUSANDS.fullmatch(
            value.strip()
        ):  # Keep it a float, so that integer fields refuse it.
            return value if name == "stop" else parsed
        if parsed is not None and (name != "stop" or isinstance(parsed, list)):
            value = parsed
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _turns_or_text(column: str, value: Any) -> Any:
    """Parses a list of messages that a table holds as text, so that it is not sent as a question."""
    if not isinstance(value, str):
        return value
    is_messages = column == "messages" and re.match(r"\s*\[\s*(\{|\]\s*$)", value)
    if not (is_messages or _TURNS.match(value)):
        return value
    if isinstance(turns := _from_cell(value.strip()), list):
        return turns
    if not is_messages and not value.rstrip().endswith("]"):
        return value  # This is a question that starts by quoting a list of messages.
    raise bad_row(f"{column} looks like a list of messages, but is neither JSON nor Python", column)


def _normalise(name: str) -> str:
    """Normalises a column's name, so that `Max Tokens` becomes `max_tokens`."""
    return "_".join(name.lower().replace("-", " ").split())


def _from_cell(text: str) -> Any:
    """Parses JSON, a list or dict as pandas writes it, TRUE, FALSE or a decimal comma, else gives None."""
    if text.lower() in ("true", "false") or _DECIMAL_COMMA.fullmatch(text):
        text = text.lower().replace(",", ".")
    try:
        return parse_json(text.encode())
    except ApiError:
        if not text.startswith(("[", "{")):
            return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse_json(json.dumps(ast.literal_eval(text)).encode())
    except (ApiError, SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def _is_blank(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def parquet_batches(path: Path) -> Iterator[Any]:
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(PARQUET_ROWS, use_threads=False)
    except pyarrow.ArrowException as error:
        raise MercuryError(f"the file cannot be read as Parquet: {error}") from None


def parquet_records(path: Path) -> Iterator[Record]:
    records = (record for batch in parquet_batches(path) for record in batch.to_pylist())
    return ((number, record, None) for number, record in enumerate(records, 1))
