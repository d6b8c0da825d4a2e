"""Finds the one type that holds all of a column's values exactly, whichever formats they came from."""

import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow

from mercury_serve.offline.columns import TEXT
from mercury_serve.readers import CsvCell

_TIMESTAMP = pyarrow.timestamp("us")
_TYPES = {
    frozenset(kinds): arrow
    for kinds, arrow in (
        ([bool], pyarrow.bool_()),
        ([datetime.date], pyarrow.date32()),
        ([datetime.datetime], _TIMESTAMP),
        ([datetime.date, datetime.datetime], _TIMESTAMP),
        ([datetime.time], pyarrow.time64("us")),
        ([datetime.timedelta], pyarrow.duration("us")),
    )
}
_WHOLE_NUMBERS = (
    (range(-(2**63), 2**63), pyarrow.int64()),
    (range(2**64), pyarrow.uint64()),
    (range(1 - 10**38, 10**38), pyarrow.decimal128(38)),
)
_EXACT_IN_A_FLOAT = 2**53
_DAY, _TIME = "[0-9]{4}-[0-9]{2}-[0-9]{2}", r"[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6})?)?"
# A sign or a zero in front marks a phone number or an id, which must stay text.
_SPELLINGS: tuple[tuple[re.Pattern[str], Callable[[str], Any]], ...] = (
    (re.compile("0|-?[1-9][0-9]{0,37}"), int),
    (re.compile(r"(?=.{,16}$)-?(0|[1-9][0-9]*)\.[0-9]+"), float),
    (re.compile("(?i)true|false"), lambda text: text.lower() == "true"),
    (re.compile(_DAY), datetime.date.fromisoformat),
    (re.compile(f"{_DAY}[ T]{_TIME}"), datetime.datetime.fromisoformat),
    (re.compile(_TIME), datetime.time.fromisoformat),
)


@dataclass
class ColumnType:
    """A CSV file has no types. Its cells take the type that other parts give the column, if they all fit it."""

    _kinds: set[type] = field(default_factory=set)
    _lowest: int = 0
    _highest: int = 0
    _declared: set[Any] = field(default_factory=set)
    """The types that Parquet parts give their values, and None if another part has a value."""
    _is_typed: bool = False
    """Whether any value is from another format than CSV."""

    def add(self, value: Any, declared: Any = None) -> None:
        if isinstance(value, CsvCell):
            value = _spelt_by(value)
        elif value is not None:
            self._is_typed = True
        if value is None:
            return
        self._declared.add(declared)
        self._kinds.add(str if getattr(value, "tzinfo", None) else type(value))
        if type(value) is int:
            self._lowest, self._highest = min(self._lowest, value), max(self._highest, value)

    @cached_property
    def arrow(self) -> Any:
        """The type, once every value has been added. Text takes what no other type can."""
        if not self._is_typed:
            return TEXT
        if len(self._declared) == 1 and None not in self._declared:
            return next(iter(self._declared))
        if self._kinds == {int}:
            fitting = (
                t for span, t in _WHOLE_NUMBERS if self._lowest in span and self._highest in span
            )
            return next(fitting, TEXT)
        if self._kinds <= {int, float} and max(-self._lowest, self._highest) <= _EXACT_IN_A_FLOAT:
            return pyarrow.float64()
        return _TYPES.get(frozenset(self._kinds), TEXT)

    def typed(self, value: Any) -> Any:
        """Returns a value as one of the column's type, which must not be text."""
        value = _spelt_by(value) if isinstance(value, CsvCell) else value
        if type(value) is datetime.date and self.arrow == _TIMESTAMP:
            return datetime.datetime.combine(value, datetime.time())
        return value


def _spelt_by(text: str) -> Any:
    """Returns the value that text spells in a way that leaves no doubt, and otherwise the text."""
    for pattern, parse in _SPELLINGS:
        if pattern.fullmatch(text):
            with suppress(ValueError):
                return parse(text)
    return str(text) or None
