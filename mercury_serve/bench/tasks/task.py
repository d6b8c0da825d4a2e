"""The type that every evaluation task has, and helpers for parsing a task's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mercury_engines import MercuryError
from mercury_serve.text.datasets import PromptRow

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    """A set of prompts, and how to score the answers to them."""

    name: str
    label: str  # What a plot calls the score.
    rows: Sequence[PromptRow]  # The prompts, as the model gets them.
    mark: Callable[[Sequence[str]], Sequence[float]] | None = None
    """Marks one answer per row, from 0 to 1. If it is None, answers are only compared with those at `high`."""
    chance: float = 0.0  # The score of a model that knows nothing.
    is_long: bool = False  # If true, answers must not end before their token limit.
    notes: Sequence[str] = ()  # Remarks to show the user.


def parse_rows(rows: Sequence[PromptRow], read: Callable[[PromptRow], T]) -> list[T]:
    """Applies `read` to each row, and turns its ValueError into an error that names the row."""
    found = []
    for number, row in enumerate(rows, 1):
        try:
            found.append(read(row))
        except ValueError as error:
            raise MercuryError(f"row {number}: {error}") from None
    return found


def texts_in(row: PromptRow, key: str) -> list[str]:
    value = row.fields.get(key)
    if not (isinstance(value, list) and value and all(isinstance(item, str) for item in value)):
        raise ValueError(f'"{key}" must be a list of texts')
    return value
