"""Decides whether a delimited file's quotes enclose its cells, as Excel writes them, or are only text."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from mercury_engines import MercuryError
from mercury_serve.readers import Table

_FLAG = "--quoting csv if quotes enclose cells, as in Excel, or --quoting none if they are text"


class Quoting(NamedTuple):
    has_quotes: bool
    doubt: str | None = None
    """A note for the user, if the other reading is possible too."""


class _Sign(Enum):
    """What a row with a quote in it looks like, if quotes are taken to enclose cells."""

    NEEDED = auto()
    """They protect a separator, a line break or a doubled quote."""
    NEEDLESS = auto()
    """They enclose a cell that could do without."""
    MERGING = auto()
    """They enclose lines each of which could be a row."""
    BARE = auto()
    """One stands in a cell that is not enclosed, which no program that quotes would write."""
    BROKEN = auto()


def find_quoting(table: Table, is_tsv: bool) -> Quoting:
    """Commas and semicolons go with quotes by the standard. Tabs and bars are used both ways."""
    is_standard = table.separator not in "\t|" and not (is_tsv and len(table.header) == 1)
    if table.header_text.lstrip().startswith('"'):
        return Quoting(True)
    first: dict[_Sign, int] = {}
    for line, sign in _signs(table, is_standard):
        if is_standard and sign is _Sign.NEEDED:
            return Quoting(True)
        first.setdefault(sign, line)
    needed, needless, merging, bare, broken = map(first.get, _Sign)
    if broken and (needed or (is_standard and merging)):
        raise MercuryError(
            f"the quotes of line {needed or merging} enclose a cell, and those of line {broken} "
            f"cannot; give {_FLAG}"
        )
    if needed or is_standard or not (needless or merging or broken):
        return Quoting(True, _doubt(merging, "enclose a cell") if merging else None)
    if broken:
        return Quoting(False)
    if merging and len(table.header) > 1:
        raise MercuryError(
            f"line {merging} opens a quote, and the lines up to its end may be one row or several; "
            f"give {_FLAG}"
        )
    return Quoting(not bare, _doubt(merging or needless, "be text" if bare else "enclose a cell"))


def _doubt(line: int | None, reading: str) -> str:
    return (
        f"the quotes of line {line} can be read two ways, and are taken to {reading}. Give {_FLAG}"
    )


def _signs(table: Table, is_standard: bool) -> Iterator[tuple[int, _Sign]]:
    width = len(table.header)
    for numbered, cells in table.rows(has_quotes=True):
        line, text = numbered[0]
        if not isinstance(text, str) or '"' not in text:
            continue
        split = [str(each).rstrip("\r\n").split(table.separator) for _, each in numbered]
        are_rows = all(len(row) >= width for row in split if any(row))
        if cells is None or (not is_standard and are_rows and len(cells) < width):
            yield line, _Sign.BROKEN
        elif len(split) > 1:
            long = "".join(cell for cell in cells if "\n" in cell or "\r" in cell)
            # Rows may lack their last cells, and a tab is unusual in text.
            are_short_rows = "\t" in long and all(len(row) > 1 for row in split if any(row))
            is_merging = (are_rows or (are_short_rows and not is_standard)) and '"' not in long
            yield line, _Sign.MERGING if is_merging else _Sign.NEEDED
        elif len(split[0]) != len(cells):
            yield line, _Sign.NEEDED
        else:
            for written, cell in zip(split[0], cells, strict=True):
                if written.count('"') > cell.count('"'):
                    yield line, _Sign.NEEDED if '"' in cell else _Sign.NEEDLESS
                elif '"' in cell:
                    yield line, _Sign.BARE
