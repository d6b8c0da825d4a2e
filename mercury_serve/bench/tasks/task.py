"""What every task gives the evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mercury_engines import MercuryError
from mercury_serve.bench.scores import Estimate
from mercury_serve.text.datasets import PromptRow

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    name: str
    label: str
    """Of its score, for a plot."""
    rows: Sequence[PromptRow]
    """As the model is asked them."""
    score: Callable[[Sequence[str]], Estimate] | None = None
    """Of an answer to each row. Without it, answers are only compared with those at `high`."""
    chance: float = 0.0
    """The score of a model that knows nothing."""
    is_long: bool = False
    """Answers may not end before their limit."""
    notes: Sequence[str] = ()


def each_of(rows: Sequence[PromptRow], read: Callable[[PromptRow], T]) -> list[T]:
    """`read` raises ValueError for a row that is not of its task."""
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
