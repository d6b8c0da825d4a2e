"""Writes the answers, in the input's order, as JSON Lines, CSV, Excel or Parquet."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow
from pyarrow import parquet

from mercury_serve.batch.command.parts import Input
from mercury_serve.batch.command.tables.column_types import ColumnType
from mercury_serve.batch.command.tables.source import PARQUET_ROWS
from mercury_serve.batch.command.tables.workbooks import write_workbook
from mercury_serve.offline.columns import TEXT, AnswerColumns, arrow_table, with_columns
from mercury_serve.offline.rows import Json, Outcome
from mercury_serve.offline.task import RowTask
from mercury_serve.offline.values import as_text, jsonable
from mercury_serve.readers import CsvCell

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
PART_CHUNKS = 256  # Of up to `PARQUET_ROWS` rows each.

_DELIMITED = (".csv", ".tsv")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def answer_writers(
    suffix: str, source: Input, task: RowTask, outcomes: Iterator[Outcome], in_parts: bool
) -> Iterator[Callable[[Any], None]]:
    """Yields a function for each file of the output, which must write it before the next is asked for."""
    answered, added = zip(source.rows(), outcomes, strict=True), AnswerColumns(task, source.columns)
    header = [*source.columns, *added.schema.names]
    if source.is_openai and suffix in (".jsonl", ".ndjson", ".json"):
        records = (outcome.as_openai(row.id, row.line) for row, outcome in answered)
    else:
        kept = () if suffix in _DELIMITED else source.columns.items()
        typed = partial(_typed, {name: column for name, column in kept if column.arrow != TEXT})
        records = (typed(row.columns) | added.of(outcome, row.place) for row, outcome in answered)
    chunks = _tables(source, added.schema, records) if suffix == ".parquet" else _lists(records)
    for first in chunks:
        part = chain([first], islice(chunks, PART_CHUNKS - 1 if in_parts else None))
        yield partial(_write, suffix, header, part)


def _typed(types: dict[str, ColumnType], columns: Json) -> Json:
    return columns | {n: kind.typed(columns[n]) for n, kind in types.items() if n in columns}


def _write(suffix: str, header: list[str], chunks: Iterator[Any], file: Any) -> None:
    records = chain.from_iterable(chunks)
    if suffix == ".parquet":
        _write_parquet(file, chunks)
    elif suffix == ".xlsx":
        write_workbook(file, header, (map(record.get, header) for record in records))
    elif suffix in _DELIMITED:
        _write_csv(file, header, records, "\t" if suffix == ".tsv" else ",")
    else:
        # Some readers split lines at Unicode's separators, so all but ASCII is escaped.
        for record in records:
            file.write(json.dumps(jsonable(record)).encode() + b"\n")


def _lists(records: Iterator[Json]) -> Iterator[list[Json]]:
    return iter(lambda: list(islice(records, PARQUET_ROWS)), [])


def _write_csv(file: Any, header: list[str], records: Iterable[Json], separator: str) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file), delimiter=separator)
    writer.writerow(map(_csv_cell, header))
    for record in records:
        writer.writerow([_csv_cell(record.get(name)) for name in header])


def _csv_cell(value: Any) -> str:
    """Prefixes text that a spreadsheet would run as a formula with an apostrophe, which marks it as text.

    A cell from a CSV file is no more dangerous than it was there, and must still join with its original.
    """
    if isinstance(value, CsvCell):
        return value
    text = as_text(value) or ""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_parquet(file: Any, tables: Iterator[Any]) -> None:
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _tables(source: Input, added: Any, records: Iterator[Json]) -> Iterator[Any]:
    if source.arrow_schema():  # Parquet's columns are copied with their types unchanged.
        for own in source.arrow_tables():
            if not (chunk := list(islice(records, len(own)))):
                return
            yield with_columns(own.slice(0, len(chunk)), chunk, added)
        return
    typed = [(name, column.arrow) for name, column in source.columns.items()]
    for chunk in _lists(records):
        yield arrow_table(chunk, pyarrow.schema([*typed, *added]))
