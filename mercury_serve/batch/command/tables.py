"""Reads the records of a CSV or Parquet file."""

import csv
from collections import Counter, deque
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from mercury_engines import MercuryError
from mercury_serve.batch.rows import bad_row
from mercury_serve.protocol.errors import ApiError
from mercury_serve.readers import readable

Record = tuple[int, dict[str, Any], ApiError | None]
"""Its line, as many of its columns as could be read, and its fault."""

PARQUET_ROWS = 512
_SEPARATORS = ",;\t|"
_NONE = "\x1f"  # For a file of one column, whose commas are text.
TITLE_LINES = 50
_OPEN_QUOTE = bad_row("a quote is not closed, or text follows its end")


def parquet_batches(path: Path) -> Iterator[Any]:
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(PARQUET_ROWS, use_threads=False)
    except pyarrow.ArrowException as error:
        raise MercuryError(f"the file cannot be read as Parquet: {error}") from None


def parquet_records(path: Path) -> Iterator[Record]:
    records = (record for batch in parquet_batches(path) for record in batch.to_pylist())
    return ((number, record, None) for number, record in enumerate(records, 1))


def csv_records(
    lines: Iterator[str | ApiError], wanted: Collection[str], longest: int
) -> Iterator[Record]:
    """The header is the first line with one of the `wanted` names, and shows the separator."""
    csv.field_size_limit(max(longest, csv.field_size_limit()))
    top = list(islice(lines, TITLE_LINES))
    at, separator, header = _find_header(top, wanted)
    feed = _Feed(enumerate(chain(top[at + 1 :], lines), at + 2))
    reader = csv.reader(
        feed,
        delimiter=separator,
        strict=True,
        skipinitialspace=separator != _NONE and f"{separator} " in str(top[at]),
    )
    while True:
        feed.taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, ApiError):
            # An open quote must not swallow the rows after it.
            (line, text), *others = feed.taken
            feed.again.extendleft(reversed(others))
            yield (
                line,
                dict.fromkeys(header, ""),
                text if isinstance(text, ApiError) else _OPEN_QUOTE,
            )
            continue
        if any(map(str.strip, cells)):
            yield _record(feed.taken[0][0], header, cells)


def _record(line: int, header: list[str], cells: list[str]) -> Record:
    fault = None
    try:
        readable("".join(cells))
    except ApiError as error:
        fault, cells = error, [cell.encode(errors="replace").decode() for cell in cells]
    if any(map(str.strip, cells[len(header) :])):
        fault = bad_row(
            f"the row has {len(cells)} cells and the header {len(header)}; quote text that holds the separator"
        )
    return line, dict(zip(header, chain(cells, [""] * len(header)), strict=False)), fault


def _find_header(top: list[str | ApiError], wanted: Collection[str]) -> tuple[int, str, list[str]]:
    lines = [(at, line) for at, line in enumerate(top) if isinstance(line, str) and line.strip()]
    found = [_as_header(line, wanted) for _, line in lines]
    for (at, _), header, following in zip(lines, found, [*found[1:], None], strict=False):
        # A title may be the one word that is looked for.
        if header and not (following and len(header[1]) == 1 < len(following[1])):
            separator, names = header
            repeated = [name for name, count in Counter(map(str.lower, names)).items() if count > 1]
            if repeated:
                raise MercuryError(f"line {at + 1}: two columns are named {repeated[0]!r}")
            return at, separator, names
    raise MercuryError(
        f"no header has a column named {' or '.join(wanted)}; name it with --prompt-column"
    )


def _as_header(line: str, wanted: Collection[str]) -> tuple[str, list[str]] | None:
    for separator in (_NONE, *_SEPARATORS):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        names = [cell.strip().encode(errors="replace").decode() for cell in cells]
        if any(name.lower() in wanted for name in names):
            return separator, [name or f"column_{at}" for at, name in enumerate(names, 1)]
    return None


class _Feed:
    """Gives a CSV reader its lines, and remembers those of the current record."""

    def __init__(self, lines: Iterator[tuple[int, str | ApiError]]) -> None:
        self._lines = lines
        self.taken: list[tuple[int, str | ApiError]] = []
        self.again: deque[tuple[int, str | ApiError]] = deque()

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        self.taken.append(self.again.popleft() if self.again else next(self._lines))
        if isinstance(line := self.taken[-1][1], ApiError):
            raise line
        return line
