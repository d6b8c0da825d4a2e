"""Reads JSON Lines and CSV in bounded memory. A bad row is yielded as an error, for the caller to judge."""

import codecs
import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat
from typing import IO, Any

from mercury_engines import MercuryError
from mercury_engines.files import encoding_of
from mercury_serve.protocol.body import parse_json
from mercury_serve.protocol.errors import ApiError, bad_row

Record = tuple[int, dict[str, Any], ApiError | None]
"""A row's line number, as many of its columns as could be read, and its error if it has one."""
Lines = list[tuple[int, str | ApiError]]
"""Lines of a file, each with its number."""

_SEPARATORS = ",;\t|"
# This stands in for a separator in a one-column file, whose commas are text.
_NO_SEPARATOR = "\x1f"
TITLE_LINES = 50  # The header must be within this many lines of the top.
_OPEN_QUOTE = bad_row("a quote is not closed, or text follows its end")


class CsvCell(str):
    """Text as a delimited file holds it, where nothing says what type it has."""

    __slots__ = ()


_EMPTY_CELL = CsvCell()


class NoHeaderError(Exception):
    """No line near the top of a table has the columns that are needed."""


def lines_of(
    file: "io.BufferedReader[Any]", longest: int, encoding: str | None = None
) -> Iterator[str | ApiError]:
    """Yields lines with their endings, and an error in place of each line that exceeds `longest` characters."""
    head, lines = file.peek(3), 0
    if encoding is None or head.startswith(codecs.BOM_UTF8):
        encoding = encoding_of(head)
    try:
        with io.TextIOWrapper(file, encoding, newline="") as text:
            for line in _bounded(text, longest):
                if isinstance(line, str):
                    line.encode()  # Some codecs, such as UTF-7, let half of a surrogate pair through.
                lines += 1
                yield line
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # It has the bytes that were read ahead.
            lines += len(error.object[: error.start + 1].splitlines()) - 1
        raise MercuryError(
            f"line {lines + 1} is not {encoding.upper().removesuffix('-SIG')} text; save the file as "
            "UTF-8, or give `mercury batch` its --encoding, such as cp1252 for Excel's plain CSV"
        ) from None


def _bounded(text: IO[str], longest: int) -> Iterator[str | ApiError]:
    while line := text.readline(longest):
        if len(line) < longest or line[-1] in "\r\n":
            yield line
            continue
        while (rest := text.readline(longest)) and rest[-1] not in "\r\n":
            pass
        yield bad_row(f"the row is longer than {longest} characters", code="request_too_large")


def jsonl_objects(
    lines: Iterator[str | ApiError],
) -> Iterator[tuple[int, dict[str, Any] | ApiError]]:
    """Parses JSON Lines into pairs of a line number and an object or error. Empty lines are skipped."""
    for number, line in enumerate(lines, 1):
        if isinstance(line, ApiError):
            yield number, line
        elif number == 1 and re.match(r"\s*\[\s*(\{|$)", line):
            raise MercuryError(
                "the file is one JSON array; put each row on a line of its own, with no commas between"
            )
        elif line.strip():
            try:
                value = parse_json(line.strip().encode(), "the row", allow_nan=True)
            except ApiError as error:
                value = error
            is_usable = isinstance(value, dict | ApiError)
            yield number, value if is_usable else bad_row("each line must be one JSON object")


class Table:
    """A delimited file. Its header is the first line whose cells pass `is_header`, and sets the separator."""

    def __init__(
        self, lines: Iterator[str | ApiError], is_header: Callable[[list[str]], bool], longest: int
    ) -> None:
        csv.field_size_limit(max(longest, csv.field_size_limit()))
        top = list(islice(lines, TITLE_LINES))
        at, self.separator, self.header = _find_header(top, is_header)
        self.header_text = str(top[at])
        self._feed = _Feed(enumerate(chain(top[at + 1 :], lines), at + 2))

    def rows(self, has_quotes: bool) -> Iterator[tuple[Lines, list[str] | None]]:
        """Yields the lines of each row with its cells, or with None if they cannot be parsed."""
        feed = self._feed
        reader = csv.reader(
            feed,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=f"{self.separator} " in self.header_text,
        )
        while True:
            feed.taken = []
            try:
                cells = next(reader)
            except StopIteration:
                return
            except (csv.Error, ApiError):
                # An open quote must not swallow the rows after it.
                feed.pushed_back.extendleft(reversed(feed.taken[1:]))
                yield feed.taken[:1], None
            else:
                yield feed.taken, cells


def csv_records(
    lines: Iterator[str | ApiError],
    is_header: Callable[[list[str]], bool],
    longest: int,
    has_quotes: bool = True,
) -> Iterator[Record]:
    """Parses CSV. Without `has_quotes`, a quote is text like any other, and each line is a row."""
    table = Table(lines, is_header, longest)
    header: list[str] = list(map(CsvCell, table.header))
    for ((line, text), *_), cells in table.rows(has_quotes):
        if cells is None:
            error = text if isinstance(text, ApiError) else _OPEN_QUOTE
            yield line, dict.fromkeys(header, _EMPTY_CELL), error
        elif any(map(str.strip, cells)):
            yield _record(line, header, cells)


def _record(line: int, header: list[str], cells: list[str]) -> Record:
    fault = None
    if any(map(str.strip, cells[len(header) :])):
        fault = bad_row(
            f"the row has {len(cells)} cells and the header {len(header)}; quote text that holds the separator"
        )
    padded = chain(map(CsvCell, cells), repeat(_EMPTY_CELL))
    return line, dict(zip(header, padded, strict=False)), fault


def _find_header(
    top: list[str | ApiError], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    lines = [(at, line) for at, line in enumerate(top) if isinstance(line, str) and line.strip()]
    found = [_as_header(line, is_header) for _, line in lines]
    for (at, _), header, following in zip(lines, found, [*found[1:], None], strict=False):
        # A one-word title may match a column's name, so it yields to a wider header on the next line.
        if header and not (following and len(header[1]) == 1 < len(following[1])):
            separator, names = header
            repeated = [name for name, count in Counter(map(str.lower, names)).items() if count > 1]
            if repeated:
                raise MercuryError(f"line {at + 1}: two columns are named {repeated[0]!r}")
            return at, separator, names
    raise NoHeaderError


def _as_header(line: str, is_header: Callable[[list[str]], bool]) -> tuple[str, list[str]] | None:
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        names = [cell.strip() for cell in cells]
        if is_header(names):
            return separator, [name or f"column_{at}" for at, name in enumerate(names, 1)]
    return None


class _Feed:
    """Gives a CSV reader its lines, and remembers those of the current record."""

    def __init__(self, lines: Iterator[tuple[int, str | ApiError]]) -> None:
        self._lines = lines
        self.taken: Lines = []
        self.pushed_back: deque[tuple[int, str | ApiError]] = deque()

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        self.taken.append(self.pushed_back.popleft() if self.pushed_back else next(self._lines))
        if isinstance(line := self.taken[-1][1], ApiError):
            raise line
        return line
