"""Reads one input file as rows: either OpenAI's batch lines, or plain rows with the user's own columns."""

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
from mercury_serve.batch.command.tables.quoting import Quoting, find_quoting
from mercury_serve.batch.command.tables.workbooks import workbook_records
from mercury_serve.offline.layout import RowLayout
from mercury_serve.offline.rows import Row, openai_row
from mercury_serve.protocol.errors import ApiError
from mercury_serve.readers import NoHeaderError, Record, Table, csv_records, jsonl_objects, lines_of

PARQUET_ROWS = 512
CHECK_ENCODING = "give --encoding if the file is UTF-16 without a byte-order mark"
"""Such a file may be valid UTF-8 too, in which nothing can be parsed."""


@dataclass(frozen=True, kw_only=True)
class InputLayout(RowLayout):
    """Adds how the files are read. These names are stored in the manifest too."""

    encoding: str | None = None
    quoting: str | None = None
    sheet: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise MercuryError(f"--encoding: there is no text encoding {self.encoding!r}") from None

    @property
    def flags_for_plain_rows(self) -> list[str]:
        """The flags in use that mean nothing to OpenAI's requests."""
        given = {
            "--template": self.template,
            "--prompt-column": self.prompt_column,
            "--field-column": self.field_columns,
            "--system": self.system,
            "--raw": self.raw,
        }
        return [flag for flag, value in given.items() if value]


@dataclass
class Source:
    """An input file, whose rows can be read any number of times. `longest` limits a row's characters."""

    path: Path
    suffix: str
    layout: InputLayout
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
            and each.isdisjoint(self.layout.prompt_columns)
            for each in names
        )
        return "openai" if is_openai else "jsonl"

    @cached_property
    def quoting(self) -> Quoting:
        if self.layout.quoting:
            return Quoting(self.layout.quoting == "csv")
        table = Table(self._lines(), self._is_header, self.longest)
        return find_quoting(table, self.suffix == ".tsv")

    def declared_types(self) -> dict[str, Any]:
        if self.kind != "parquet":
            return {}
        with _reading_parquet():
            return {column.name: column.type for column in parquet.read_schema(self.path)}

    def openai_rows(self) -> Iterator[Row]:
        return (openai_row(*line) for line in jsonl_objects(self._lines()))

    def records(self) -> Iterator[Record]:
        layout = self.layout
        try:
            if self.kind == "parquet":
                records = (row for batch in parquet_batches(self.path) for row in batch.to_pylist())
                yield from ((number, row, None) for number, row in enumerate(records, 1))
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
            names = " or ".join(layout.prompt_columns)
            advice = "check --template" if layout.template else "name it with --prompt-column"
            if self.kind == "csv":
                advice += f", or {CHECK_ENCODING}"
            raise MercuryError(f"no header has a column named {names}; {advice}") from None

    def _is_header(self, names: list[str]) -> bool:
        return any(name.lower() in self.layout.prompt_columns for name in names)

    def _lines(self) -> Iterator[str | ApiError]:
        with self.path.open("rb") as file:
            yield from lines_of(file, self.longest, self.layout.encoding)


@contextmanager
def _reading_parquet() -> Iterator[None]:
    try:
        yield
    except pyarrow.ArrowException as error:
        raise MercuryError(f"the file cannot be read as Parquet: {error}") from None


def parquet_batches(path: Path) -> Iterator[Any]:
    with _reading_parquet(), parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        yield from file.iter_batches(PARQUET_ROWS, use_threads=False)
