"""Multiple choice, as in MMLU. The model generates its answer, so every decoding method is scored alike."""

import re
import statistics
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from mercury_serve.bench.tasks.task import Task, parse_rows, texts_in
from mercury_serve.text.datasets import PromptRow

# "A" and "I" are also words, so a letter counts only where no word follows it.
_LETTERS = (
    re.compile(r"(?i:answer|option|choice)(?: is)?\W{0,5}\b([A-Z])\b(?! [a-z]|')"),
    re.compile(r"(?i:answer|option|choice)(?: is)?\W{0,5}\b([B-HJ-Z])\b"),
    re.compile(r"(?m)^\W*([A-Z])(?:[.):*]|\s*$)"),
)


class _Question(NamedTuple):
    asked: PromptRow
    options: Sequence[str]
    right: int


def task(rows: Sequence[PromptRow]) -> Task:
    questions = parse_rows(rows, _read)

    def mark(texts: Sequence[str]) -> Sequence[float]:
        pairs = zip(texts, questions, strict=True)
        return [chosen(text, each.options) == each.right for text, each in pairs]

    chance = statistics.mean(1 / len(each.options) for each in questions)
    return Task("choices", "Right choices", [each.asked for each in questions], mark, chance)


def chosen(text: str, options: Sequence[str]) -> int | None:
    """Returns the index of the option that an answer names by letter, or else of the only one it quotes."""
    for pattern in _LETTERS:
        named = {ascii_uppercase.index(letter) for letter in pattern.findall(text)}
        if len(named) == 1 and max(named) < len(options):
            return named.pop()
    quoted = [
        index
        for index, option in enumerate(options)
        if option and re.search(rf"(?<!\w){re.escape(option)}(?!\w)", text, re.IGNORECASE)
    ]
    return quoted[0] if len(quoted) == 1 else None


def _read(row: PromptRow) -> _Question:
    options = texts_in(row, "choices")
    if not 2 <= len(options) <= len(ascii_uppercase):
        raise ValueError('"choices" must list 2 to 26 texts')
    letters = ascii_uppercase[: len(options)]
    answer = (row.answer or "").strip().upper().removesuffix(".0")  # Data frames write 1 as 1.0.
    indices = {name: at for at, letter in enumerate(letters) for name in (letter, str(at))}
    if answer not in indices:
        raise ValueError(f'"answer" must be a letter up to {letters[-1]}, or an index from 0')
    listed = "\n".join(f"{letter}. {text}" for letter, text in zip(letters, options, strict=True))
    prompt = f"{row.question}\n\n{listed}\n\nAnswer with the letter of the right choice."
    return _Question(row.rephrased(prompt), options, indices[answer])
