"""Reads one input file as rows: either OpenAI's batch lines, or plain rows with the user's own columns."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from mercury_engines import MercuryError
from mercury_serve.batch.command.layout import RowMaker
from mercury_serve.batch.command.quoting import Quoting, find_quoting
from mercury_serve.batch.command.workbooks import workbook_records
from mercury_serve.offline.rows import Row, openai_row
from mercury_serve.protocol.errors import ApiError
from mercury_serve.readers import NoHeaderError, Record, Table, csv_records, jsonl_objects, lines_of

PARQUET_ROWS = 512
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass
class Source:
    """An input file, whose rows can be read any number of times. `longest` limits a row's characters."""

    path: Path
    suffix: str
    maker: RowMaker
    longest: int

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
            "body" in each
            and each & {"url", "custom_id"}
            and each.isdisjoint(self.maker.layout.prompt_columns)
            for each in names
        )
        return "openai" if is_openai else "jsonl"

    @cached_property
    def quoting(self) -> Quoting:
        layout = self.maker.layout
        if layout.quoting:
            return Quoting(layout.quoting == "csv")
        with self.path.open("rb") as file:
            lines = lines_of(file, self.longest, layout.encoding)
            return find_quoting(Table(lines, self._is_header, self.longest), self.suffix == ".tsv")

    def declared_types(self) -> dict[str, Any]:
        if self.kind != "parquet":
            return {}
        with _reading_parquet():
            return {column.name: column.type for column in parquet.read_schema(self.path)}

    def rows(self) -> Iterator[Row]:
        if self.kind == "openai":
            return (openai_row(*line) for line in jsonl_objects(self._lines()))
        return map(self.maker.row, self.records())

    def records(self) -> Iterator[Record]:
        layout = self.maker.layout
        try:
            if self.kind == "parquet":
                yield from parquet_records(self.path)
            elif self.kind == "xlsx":
                yield from workbook_records(self.path, layout.prompt_columns, layout.sheet)
            elif self.kind == "csv":
                yield from csv_records(
                    self._lines(), self._is_header, self.longest, self.quoting.has_quotes
                )
            else:
                for line, raw in jsonl_objects(self._lines()):
                    yield (line, {}, raw) if isinstance(raw, ApiError) else (line, raw, None)
        except NoHeaderError:
            raise layout.no_header from None

    def _is_header(self, names: list[str]) -> bool:
        return any(name.lower() in self.maker.layout.prompt_columns for name in names)

    def _lines(self) -> Iterator[str | ApiError]:
        encoding, is_checked = self.maker.layout.encoding, not self.maker.is_from_version_1
        with self.path.open("rb") as file:
            for number, line in enumerate(lines_of(file, self.longest, encoding), 1):
                if isinstance(line, str) and is_checked and _UNDECODED.search(line):
                    raise MercuryError(
                        f"line {number} is not {encoding or 'UTF-8'}; name the file's "
                        "encoding, as with --encoding cp1252 for Excel's plain CSV"
                    )
                yield line


@contextmanager
def _reading_parquet() -> Iterator[None]:
    try:
        yield
    except pyarrow.ArrowException as error:
        raise MercuryError(f"the file cannot be read as Parquet: {error}") from None


def parquet_batches(path: Path) -> Iterator[Any]:
    with _reading_parquet(), parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        yield from file.iter_batches(PARQUET_ROWS, use_threads=False)


def parquet_records(path: Path) -> Iterator[Record]:
    records = (record for batch in parquet_batches(path) for record in batch.to_pylist())
    return ((number, record, None) for number, record in enumerate(records, 1))
