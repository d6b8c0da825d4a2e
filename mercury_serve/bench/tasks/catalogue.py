"""Builds a task from a data set's rows, detecting its kind from their fields."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from mercury_engines import MercuryError
from mercury_serve.bench.scores import final_number
from mercury_serve.bench.tasks import choices, code, instructions, topic
from mercury_serve.bench.tasks.task import Task, parse_rows
from mercury_serve.text.datasets import PromptRow, starter_prompts

Kind = Literal["auto", "agreement", "gsm8k", "choices", "instructions", "on-topic", "code"]
_BUILT_IN_STRIDE = 89  # The built-in questions are grouped by kind, so a stride mixes the kinds.


def make_task(
    rows: Sequence[PromptRow] | None,
    kind: Kind = "auto",
    *,
    limit: int | None = None,
    run_code: bool = False,
    can_chat: bool = True,
) -> Task:
    """Builds a task from the first `limit` rows, or from the built-in questions if `rows` is None."""
    rows = (_built_in(kind) if rows is None else rows)[:limit]
    kind = _kind_of(rows) if kind == "auto" else kind
    if run_code and kind != "code":
        raise MercuryError("--run-code is for rows in HumanEval's or MBPP's format")
    match kind:
        case "gsm8k":
            return _arithmetic(rows)
        case "choices":
            return choices.task(rows)
        case "instructions":
            return instructions.task(rows)
        case "on-topic":
            return topic.task(rows)
        case "code":
            return code.task(rows, run_code, can_chat)
    return Task("agreement", "Agreement with high", rows)


def _built_in(kind: Kind) -> list[PromptRow]:
    questions = starter_prompts()
    if kind in ("auto", "agreement"):
        return list(map(PromptRow.asking, questions))
    mixed = [q for start in range(_BUILT_IN_STRIDE) for q in questions[start::_BUILT_IN_STRIDE]]
    if kind == "instructions":
        return instructions.with_instructions(mixed)
    if kind == "on-topic":
        return list(map(PromptRow.asking, mixed))
    raise MercuryError(f"task {kind} has no built-in rows; give --data")


def _kind_of(rows: Sequence[PromptRow]) -> Kind:
    def all_have(*keys: str) -> bool:
        return all(any(key in row.fields for key in keys) for row in rows)

    if all_have("choices") and all_have("answer"):
        return "choices"
    if all_have("instruction_id_list"):
        return "instructions"
    if all_have("entry_point", "test_list"):
        return "code"
    is_numeric = all(row.answer and final_number(row.answer) is not None for row in rows)
    return "gsm8k" if is_numeric else "agreement"


def _arithmetic(rows: Sequence[PromptRow]) -> Task:
    def number_of(row: PromptRow) -> Decimal:
        if (number := final_number(row.answer or "")) is None:
            raise ValueError('"answer" must hold a number')
        return number

    wanted = parse_rows(rows, number_of)

    def mark(texts: Sequence[str]) -> Sequence[float]:
        return [final_number(t) == n for t, n in zip(texts, wanted, strict=True)]

    return Task("gsm8k", "GSM8K accuracy", rows, mark)
