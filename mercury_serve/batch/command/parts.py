"""A job's whole input: one file, or the parts in a folder or a glob, copied so that they cannot change."""

import hashlib
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow
from fsspec.utils import glob_translate
from pyarrow import parquet

from mercury_engines import MercuryError
from mercury_serve.batch.command.files import StoragePath
from mercury_serve.batch.command.tables.column_types import ColumnType
from mercury_serve.batch.command.tables.quoting import Quoting
from mercury_serve.batch.command.tables.source import InputLayout, Source, parquet_batches
from mercury_serve.offline.layout import RowMaker
from mercury_serve.offline.rows import Row

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".xlsm")
_HIDDEN = re.compile(r"(^|/)([._]|~\$)|\.mercury/|(^|/)(Thumbs\.db|desktop\.ini)$")
_WILDCARD = re.compile(r"[*?\[]")


class InputFile(NamedTuple):
    path: StoragePath
    name: str
    """Its path within the folder. It is empty if the file is the whole input."""

    @property
    def suffix(self) -> str:
        """The format's suffix, which any of compression follows."""
        path = PurePosixPath(self.path.path.lower())
        return PurePosixPath(path.stem).suffix if path.suffix in _CODECS else path.suffix

    @property
    def partition(self) -> dict[str, str]:
        """The columns that folders such as `day=2030-01-31/` hold, as Hive and Spark write them."""
        pairs = (folder.partition("=") for folder in self.name.split("/")[:-1])
        return {unquote(name): unquote(value) for name, equals, value in pairs if equals}


def input_files(given: StoragePath, is_output: Callable[[StoragePath], bool]) -> list[InputFile]:
    """Returns the parts in the order of their names, without markers, checksums or the job's own output."""
    is_pattern = _WILDCARD.search(given.path) and not given.is_folder and given.size is None
    if not (is_pattern or given.is_folder):
        return [InputFile(given, "")]
    fixed = takewhile(
        lambda name: not (is_pattern and _WILDCARD.search(name)), given.path.split("/")
    )
    folder = StoragePath(given.system, "/".join(fixed))
    pattern = re.compile(glob_translate(given.path) if is_pattern else "")
    found = []
    for path in folder.files_below():
        name = path.path.removeprefix(f"{folder.path}/")
        if pattern.match(path.path) and not (_HIDDEN.search(name) or is_output(path)):
            found.append(InputFile(path, name))
    if not found:
        raise MercuryError(f"there is no file to read in {given}")
    for file in found:
        if file.suffix not in _SUFFIXES and not is_pattern:
            raise MercuryError(
                f"{given} holds {file.name}, whose format is unknown; "
                f"name the parts with a pattern in quotes, such as '{given}/*.csv'"
            )
    return sorted(found, key=lambda file: _natural_order(file.name))


def _natural_order(name: str) -> list[Any]:
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split("([0-9]+)", name))]


class _SurveyedFile(NamedTuple):
    file: InputFile
    source: Source
    rows: int
    counts: Counter[str]
    """In how many rows each column occurs, by its name in lower case."""


Copies = list[tuple[InputFile, Source]]


def copy_files(
    files: Sequence[InputFile], folder: Path, layout: InputLayout, longest: int
) -> tuple[Copies, str]:
    """Copies, decompresses and hashes the files, or only those that hold the rows within the limit."""
    copies, digest, left = Copies(), hashlib.sha256(), layout.limit
    for number, file in enumerate(files):
        source = Source(folder / f"input-{number}", file.suffix, layout, longest)
        digest.update(f"\0{file.name}\0".encode() if file.name else b"")
        with source.path.open("wb") as copy:
            for chunk in _chunks(file):
                digest.update(chunk)
                copy.write(chunk)
        if source.path.stat().st_size or not file.name:
            copies.append((file, source))
            with _naming(file):
                if left and not (left := left - sum(1 for _ in islice(source.records(), left))):
                    break
    return copies, digest.hexdigest()


class Input:
    """The rows of all the parts, which can be read any number of times."""

    def __init__(self, copies: Copies, layout: InputLayout) -> None:
        """Finds the columns, and refuses parts that lack those of the template or of the other parts."""
        self.maker, self._limit = RowMaker(layout), layout.limit
        self.columns: dict[str, ColumnType] = {}
        self._parts: list[_SurveyedFile] = []
        self._spellings: dict[str, str] = {}
        has_types = False
        for file, source in copies:
            with _naming(file):
                has_types |= source.kind != "csv"
        for file, source in copies:
            with _naming(file):
                if (part := self._survey(file, source, has_types)).rows:
                    layout.require_template_columns(list(part.counts))
                    self._parts.append(part)
        self._require_same_columns()

    @property
    def is_openai(self) -> bool:
        return all(part.source.kind == "openai" for part in self._parts)

    @property
    def quotings(self) -> list[tuple[InputFile, Quoting]]:
        """How the quotes of each delimited part are read."""
        return [(p.file, p.source.quoting) for p in self._parts if p.source.kind == "csv"]

    def _require_same_columns(self) -> None:
        always = {
            name: part for part in self._parts for name, n in part.counts.items() if n == part.rows
        }
        for part in self._parts:
            for name in sorted(always.keys() - part.counts.keys()):
                raise MercuryError(
                    f"the parts' columns differ: {always[name].file.name} has {self._spellings[name]!r}, "
                    f"and {part.file.name} does not"
                )
        try:
            if self.arrow_schema() and len(self._parts) > 1:
                # An integer may be too large for the float that another part has in its column.
                deque(self.arrow_tables(), maxlen=0)
        except pyarrow.ArrowException as error:
            raise MercuryError(f"the parts' columns differ: {error}") from None

    def rows(self) -> Iterator[Row]:
        rows = (row for part in self._parts for row in self._rows_of(part.file, part.source))
        return islice(rows, self._limit)

    def arrow_schema(self) -> Any:
        """Returns the columns' own types if every part is Parquet, and otherwise None."""
        if not self._parts or any(part.source.kind != "parquet" for part in self._parts):
            return None
        empty = ((p.file, parquet.read_schema(p.source.path).empty_table()) for p in self._parts)
        schemas = [self._table(file, table).schema for file, table in empty]
        return pyarrow.unify_schemas(schemas, promote_options="permissive")

    def arrow_tables(self) -> Iterator[Any]:
        """Yields the Parquet parts' rows in small tables. They may go on beyond the limit."""
        schema = self.arrow_schema()
        for part in self._parts:
            for batch in parquet_batches(part.source.path):
                table = self._table(part.file, pyarrow.Table.from_batches([batch]))
                yield table if table.schema == schema else table.select(schema.names).cast(schema)

    def _table(self, file: InputFile, table: Any) -> Any:
        for name, value in file.partition.items():
            if name not in table.column_names:
                table = table.append_column(name, pyarrow.repeat(value, len(table)))
        return table.rename_columns([self._spelt(file, name) for name in table.column_names])

    def _survey(self, file: InputFile, source: Source, has_types: bool) -> _SurveyedFile:
        rows, counts, partition = 0, Counter[str](), file.partition
        if source.kind == "openai":
            self.columns.setdefault(self._spelt(file, "custom_id"), ColumnType())
            return _SurveyedFile(file, source, 1, Counter(["custom_id"]))
        declared = source.declared_types()
        for _, columns, _ in islice(source.records(), self._limit):
            rows += 1
            for name, value in (partition | columns).items():
                counts[name.lower()] += 1
                if (spelt := self._spelt(file, name)) not in self.columns:
                    self.columns[spelt] = ColumnType()
                if has_types:
                    self.columns[spelt].add(value, declared.get(name))
        return _SurveyedFile(file, source, rows, counts)

    def _rows_of(self, file: InputFile, source: Source) -> Iterator[Row]:
        if source.kind == "openai":
            return (row._replace(part=file.name) for row in source.openai_rows())
        if not file.name:
            return map(self.maker.row, source.records())
        partition = file.partition
        records = (
            (line, {self._spelt(file, name): v for name, v in (partition | columns).items()}, fault)
            for line, columns, fault in source.records()
        )
        return (self.maker.row(record)._replace(part=file.name) for record in records)

    def _spelt(self, file: InputFile, name: str) -> str:
        """Parts may differ in the case of a column's name, and the first one's spelling holds."""
        first = self._spellings.setdefault(name.lower(), name)
        return first if file.name else name


def _chunks(file: InputFile) -> Iterator[bytes]:
    try:
        with file.path.open() as stream:
            codec = _CODECS.get(file.path.suffix)
            plain = pyarrow.CompressedInputStream(stream, codec) if codec else stream
            while chunk := plain.read(2**20):
                yield chunk
    except OSError as error:
        raise MercuryError(f"cannot read {file.path}: {error.strerror or error}") from None


@contextmanager
def _naming(file: InputFile) -> Iterator[None]:
    try:
        yield
    except MercuryError as error:
        raise MercuryError(f"{file.path}: {error}") from None
