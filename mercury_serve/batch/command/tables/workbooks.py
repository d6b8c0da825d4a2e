"""Reads and writes Excel's `.xlsx`."""

import datetime
import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils import get_column_letter

from mercury_engines import MercuryError
from mercury_serve.offline.values import as_number, as_text
from mercury_serve.readers import TITLE_LINES, NoHeaderError, Record

MAX_ROWS = 1_048_576
_CELL_CHARACTERS = 16_000  # Excel's limit is 32,767 UTF-16 units.
_EXACT_DIGITS = 15
# The format escapes characters that XML cannot hold, so text that looks like an escape must be escaped too.
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_FIRST_YEAR = 1900


def workbook_records(path: Path, wanted: Collection[str], sheet: str | None) -> Iterator[Record]:
    """Reads the one worksheet whose header has a `wanted` name. A formula gives its stored result."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                yield from _records(_choose_sheet(book, wanted, sheet), wanted)
    except (MercuryError, NoHeaderError):
        raise
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise.
        raise MercuryError(f"the file cannot be read as an .xlsx workbook: {error}") from None


def _choose_sheet(book: Any, wanted: Collection[str], name: str | None) -> Any:
    if name is not None and name not in book.sheetnames:
        raise MercuryError(f"there is no sheet {name!r}, only {', '.join(book.sheetnames)}")
    sheets = [book[name]] if name else [s for s in book.worksheets if s.sheet_state == "visible"]
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs state a wrong size, which would hide rows.
    found = [sheet for sheet in sheets if _header(sheet, wanted)]
    if not found:
        raise NoHeaderError
    if len(found) > 1:
        titles = ", ".join(sheet.title for sheet in found)
        raise MercuryError(f"several sheets have prompts ({titles}); choose one with --sheet")
    return found[0]


def _header(sheet: Any, wanted: Collection[str]) -> tuple[int, list[str]] | None:
    top = islice(enumerate(sheet.iter_rows(values_only=True), 1), TITLE_LINES)
    rows = [(at, ["" if cell is None else str(cell).strip() for cell in row]) for at, row in top]
    found = [row for row in rows if any(name.lower() in wanted for name in row[1])]
    # A one-word title may match a column's name, so a match with several cells is preferred.
    wide = [row for row in found[:2] if sum(map(bool, row[1])) > 1]
    return next(iter(wide or found), None)


def _records(sheet: Any, wanted: Collection[str]) -> Iterator[Record]:
    header_line, header = _header(sheet, wanted) or (0, [])
    if repeated := [n for n, count in Counter(map(str.lower, header)).items() if n and count > 1]:
        raise MercuryError(f"line {header_line}: two columns are named {repeated[0]!r}")
    rows = sheet.iter_rows(min_row=header_line + 1)
    for line, cells in enumerate((list(map(_value, row)) for row in rows), header_line + 1):
        if any(cell is not None and str(cell).strip() for cell in cells):
            padded = chain(cells, repeat(None, len(header) - len(cells)))
            named = enumerate(zip(chain(header, repeat("")), padded, strict=False), 1)
            columns = {
                name or f"column_{at}": _read_cell(cell, name.lower() in wanted)
                for at, (name, cell) in named
                if name or cell is not None
            }
            yield line, columns, None


def _value(cell: Any) -> Any:
    """Excel stores a date as its midnight, and only the cell's format tells the two apart."""
    value = cell.value
    is_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return (
        value.date() if is_midnight and is_datetime(cell.number_format.lower()) == "date" else value
    )


def _read_cell(cell: Any, is_prompt: bool) -> Any:
    if isinstance(cell, str):
        plain = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), cell)
        return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return str(cell) if is_prompt and cell is not None else cell


def _stored(value: Any) -> Any:
    """Returns a number, a Boolean or a date if a cell can hold that exactly, and otherwise text."""
    number = as_number(value) if isinstance(value, Decimal) else value
    if isinstance(number, float):
        fits = math.isfinite(number)
    elif isinstance(number, int):
        fits = abs(number) < 10**_EXACT_DIGITS
    else:
        is_naive = isinstance(value, _TIMES) and getattr(value, "tzinfo", None) is None
        fits = is_naive and getattr(value, "year", _FIRST_YEAR) >= _FIRST_YEAR
    return number if fits else as_text(value)


def write_workbook(file: Any, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Writes a workbook in which no text is a formula. Text too long for a cell continues in a second sheet."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    continued = None

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            kind, text = "s", _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        elif isinstance(value, float):
            kind, text = "n", repr(value)
        else:
            return value
        made: Any = WriteOnlyCell(sheet, "")
        # openpyxl would round a float to 16 digits, and truncate text that its escapes have made longer.
        made.data_type, made._value = kind, text
        return made

    for line, values in enumerate(chain([header], rows), 1):
        parts = [_parts(_stored(value)) for value in values]
        sheet.append([cell(first) for first, *_ in parts])
        for column, (_, *rest) in enumerate(parts, 1):
            for text in rest:
                if continued is None:
                    continued = book.create_sheet("Continued")
                    continued.append(["cell", "continuation"])
                continued.append([f"{get_column_letter(column)}{line}", cell(text)])
    book.save(file)


def _parts(value: Any) -> list[Any]:
    if not isinstance(value, str) or len(value.encode("utf-16-le")) // 2 < 2**15:
        return [value]
    return [value[at : at + _CELL_CHARACTERS] for at in range(0, len(value), _CELL_CHARACTERS)]
