"""Reads a trace: a table with each request's arrival time, prompt length and answer length."""

import io
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from dateutil import parser as dates

from mercury_engines import MercuryError
from mercury_engines.files import read_text
from mercury_serve.readers import NoHeaderError, csv_records

# The accepted names of each column, best first, as `_plain` writes them.
_NAMES = {
    "time": "timestamp time arrival arrivaltime arrivedat datetime seconds timestampms",
    "prompt": "contexttokens prompttokens inputtokens requesttokens inputlength",
    "answer": "generatedtokens completiontokens outputtokens responsetokens outputlength",
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"\d{1,3}([,. '\u00a0\u202f]\d{3})+")
_NUMERIC_DATE = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]\d{2,4}\b")
_DAY_AND_TIME = re.compile(r"\S[ T]+\d{1,2}:\d\d")
_DAY_NUMBERS = (36526, 73051)  # How a spreadsheet numbers the first days of 2000 and 2100.
_FEW_DAYS = 8
_MAX_SECONDS = 31 * 86400
_MAX_TOKENS = 10**7


class Arrival(NamedTuple):
    """One request of a trace. `seconds` counts from the first arrival."""

    seconds: float
    prompt_tokens: int
    answer_tokens: int


def read_trace(path: Path) -> list[Arrival]:
    """Returns the requests in order of arrival. A length of 0 tokens is read as 1."""
    names, rows = _table(path)
    if not rows:
        raise MercuryError(f"{path} holds no requests")
    day_first, is_numeric = _is_day_first(path, rows), bool(_NUMBER.fullmatch(rows[0][1][0]))
    parsed = []
    for line, (when, prompt, answer) in rows:
        try:
            moment = _number(when, names[0]) if is_numeric else _date(when, day_first)
            parsed.append((moment, _count(prompt), _count(answer)))
        except ValueError as error:
            raise MercuryError(f"{path}, line {line}: {error}") from None
    parsed.sort()
    first, duration = parsed[0][0], parsed[-1][0] - parsed[0][0]
    if is_numeric and _DAY_NUMBERS[0] < first < _DAY_NUMBERS[1] and duration < _FEW_DAYS:
        raise MercuryError(
            f"{path}: the times look like a spreadsheet's day numbers; format them as dates"
        )
    if duration > _MAX_SECONDS:
        raise MercuryError(f"{path} spans more than a month; check its earliest and latest times")
    return [Arrival(round(moment - first, 6), *lengths) for moment, *lengths in parsed]


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Returns the three columns' names, and each row's line number and cells in those columns."""
    lines = ("" if line.lstrip().startswith("#") else line for line in io.StringIO(read_text(path)))
    columns: list[str] = []

    def is_header(cells: list[str]) -> bool:
        accepted = map(str.split, _NAMES.values())
        found = [[c for n in names for c in cells if _plain(c) == n] for names in accepted]
        if all(found) and not columns:
            columns.extend(matches[0] for matches in found)
        return all(found)

    rows = []
    try:
        for line, record, fault in csv_records(lines, is_header, 0):
            if fault:
                raise MercuryError(f"line {line}: {fault}")
            # Joined files repeat the header, which is skipped.
            if (cells := [record[name].strip() for name in columns]) != columns:
                rows.append((line, cells))
            if not rows[1:] and any(
                list(map(_plain, record)).count(_plain(c)) > 1 for c in columns
            ):
                raise MercuryError("a column's name is repeated")
    except NoHeaderError:
        raise MercuryError(
            f"{path} needs a header with the columns TIMESTAMP, ContextTokens and GeneratedTokens"
        ) from None
    except MercuryError as error:
        raise MercuryError(f"{path}, {error}") from None
    return list(map(_plain, columns)), rows


def _plain(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _is_day_first(path: Path, rows: Sequence[tuple[int, list[str]]]) -> bool:
    """Only gaps between times matter, so an ambiguous date is an error only if the date changes."""
    pairs = {(int(m[1]), int(m[2])) for _, cells in rows if (m := _NUMERIC_DATE.match(cells[0]))}
    day_first, month_first = (any(pair[place] > 12 for pair in pairs) for place in (0, 1))
    if len(pairs) > 1 and day_first == month_first:
        raise MercuryError(
            f"{path}: cannot tell days from months in {rows[0][1][0]!r}; write dates as 2023-11-16"
        )
    return day_first


def _number(cell: str, column: str) -> float:
    """Parses a time as seconds, unless the header or the size of a Unix time implies a smaller unit."""
    if not _NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell.replace(",", "."))):
        raise ValueError(f"the time {cell[:40]!r} is not a number, as those above it are")
    if column.endswith("ms"):
        return value / 1000
    while abs(value) > 10**11:
        value /= 1000
    return value


def _date(cell: str, day_first: bool) -> float:
    if not _DAY_AND_TIME.search(cell):
        raise ValueError(f"{cell[:40]!r} is not a date with a time of day")
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        try:
            moment = dates.parse(cell, dayfirst=day_first and bool(_NUMERIC_DATE.match(cell)))
        except (ValueError, OverflowError):
            raise ValueError(
                f"{cell[:40]!r} is not a date; write it as 2023-11-16 18:15:46.68"
            ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _count(cell: str) -> int:
    """Parses a token count. Counts are whole, so in 1,234 and 1.234 the mark can only group digits."""
    plain = re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell.replace(",", ".")
    count = float(plain) if _NUMBER.fullmatch(plain) else math.nan
    if not (count.is_integer() and 0 <= count <= _MAX_TOKENS):
        raise ValueError(f"{cell[:40]!r} is not a number of tokens")
    return max(1, int(count))
