"""Writes the answers, in the input's order, as JSON Lines, CSV, Excel or Parquet."""

import base64
import csv
import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow
from pyarrow import parquet

from mercury_serve.batch.command.source import PARQUET_ROWS, Source, parquet_batches
from mercury_serve.batch.command.workbooks import fits_cell, write_workbook
from mercury_serve.batch.rows import Json, Outcome

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")

_ADDED_COLUMNS = {
    "response": pyarrow.string(),
    "finish_reason": pyarrow.string(),
    "prompt_tokens": pyarrow.int64(),
    "completion_tokens": pyarrow.int64(),
    "choices": pyarrow.string(),
    "error": pyarrow.string(),
}
_TYPES = [({bool}, pyarrow.bool_()), ({int}, pyarrow.int64()), ({float}, pyarrow.float64())]
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def write_answers(file: Any, suffix: str, source: Source, outcomes: Iterator[Outcome]) -> None:
    """Writes each row of `source` with its outcome, in the format that `suffix` names."""
    answered = zip(source.rows(), outcomes, strict=True)
    is_table = suffix in (".csv", ".tsv", ".xlsx", ".parquet")
    if source.kind == "openai" and not is_table:
        lines = (outcome.as_openai(row.id, row.line) for row, outcome in answered)
        return _write_lines(file, lines)
    columns = _columns_of(source)
    names = {name: _unused_name(name, columns) for name in _ADDED_COLUMNS}
    records = (
        row.columns | {names[name]: value for name, value in _added(outcome, row.line).items()}
        for row, outcome in answered
    )
    if not is_table:
        return _write_lines(file, records)
    header = [*columns, *names.values()]
    if suffix == ".xlsx":
        values = (map(record.get, header) for record in records)
        cells = ([v if fits_cell(v) else _text(v) for v in row] for row in values)
        return write_workbook(file, header, cells)
    if suffix != ".parquet":
        return _write_csv(file, header, records, "\t" if suffix == ".tsv" else ",")
    added = pyarrow.schema([(names[name], kind) for name, kind in _ADDED_COLUMNS.items()])
    return _write_parquet(file, _tables(source, columns, added, records))


def _columns_of(source: Source) -> dict[str, set[type]]:
    """Returns the input's columns, each with the types of its values."""
    columns: dict[str, set[type]] = {}
    for row in source.rows():
        for name, value in row.columns.items():
            is_huge = isinstance(value, int) and abs(value) >= 2**63
            types = columns.setdefault(name, set())
            if value is not None:
                types.add(str if is_huge else type(value))
    return columns


def _unused_name(name: str, columns: Iterable[str]) -> str:
    return _unused_name(f"mercury_{name}", columns) if name in map(str.lower, columns) else name


def _added(outcome: Outcome, line: int) -> Json:
    """Returns the columns that are added to a row. `choices` is set only if `response` would omit something."""
    if error := outcome.error(line):
        return dict.fromkeys(_ADDED_COLUMNS) | {"error": error["message"]}
    choices = outcome.body["choices"]
    message = choices[0].get("message", {})
    has_more = (
        message.keys() & {"tool_calls", "function_call", "reasoning"}
        or choices[0]["logprobs"]
        or "code_checks" in choices[0]
    )
    return {
        "response": message.get("content", choices[0].get("text")),
        "finish_reason": choices[0]["finish_reason"],
        "prompt_tokens": outcome.usage["prompt_tokens"],
        "completion_tokens": outcome.usage["completion_tokens"],
        "choices": choices if has_more or len(choices) > 1 else None,
        "error": None,
    }


def _write_lines(file: Any, records: Iterable[Json]) -> None:
    for record in records:
        # Some readers split lines at Unicode's separators, so all but ASCII is escaped.
        file.write(json.dumps(_jsonable(record)).encode() + b"\n")


def _write_csv(file: Any, header: list[str], records: Iterable[Json], separator: str) -> None:
    class Encoding:
        def write(self, text: str) -> None:
            file.write(text.encode())

    writer = csv.writer(Encoding(), delimiter=separator)
    writer.writerow(map(_escape_formula, header))
    for record in records:
        writer.writerow([_escape_formula(_text(record.get(name)) or "") for name in header])


def _escape_formula(text: str) -> str:
    """Prefixes text that a spreadsheet would run as a formula with an apostrophe, which marks it as text."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_parquet(file: Any, tables: Iterator[Any]) -> None:
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _tables(
    source: Source, columns: dict[str, set[type]], added: Any, records: Iterator[Json]
) -> Iterator[Any]:
    if source.kind == "parquet":  # The input's columns are copied with their types unchanged.
        for batch in parquet_batches(source.path):
            own = pyarrow.Table.from_batches([batch])
            new = _table(list(islice(records, len(batch))), added)
            schema = pyarrow.schema([*own.schema, *added])
            yield pyarrow.Table.from_arrays(own.columns + new.columns, schema=schema)
        return
    typed = [
        (name, next((kind for only, kind in _TYPES if types == only), pyarrow.string()))
        for name, types in columns.items()
    ]
    schema = pyarrow.schema([*typed, *added])
    while part := list(islice(records, PARQUET_ROWS)):
        yield _table(part, schema)


def _table(records: list[Json], schema: Any) -> Any:
    def values(column: Any) -> list[Any]:
        cells = (record.get(column.name) for record in records)
        return list(map(_text, cells) if column.type == pyarrow.string() else cells)

    arrays = [pyarrow.array(values(column), column.type) for column in schema]
    return pyarrow.Table.from_arrays(arrays, schema=schema)


def _text(value: Any) -> str | None:
    plain = _jsonable(value)
    return plain if isinstance(plain, str | None) else json.dumps(plain, ensure_ascii=False)


def _jsonable(value: Any) -> Any:
    """Converts a value to one that JSON can hold. Parquet also has dates, decimals, bytes and NaN."""
    if isinstance(value, dict):
        return {str(name): _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str | int) else str(value)
