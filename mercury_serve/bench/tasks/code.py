"""Python problems in HumanEval's and MBPP's formats, scored by running their tests."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from mercury_serve.bench.tasks import sandbox
from mercury_serve.bench.tasks.task import Task, parse_rows, texts_in
from mercury_serve.text.datasets import PromptRow

_FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)
_UNINDENTED = re.compile(r"^\S", re.MULTILINE)
_NOT_RUN = "The code is not run, so answers are only compared with those at high; see --run-code"


class Problem(NamedTuple):
    """A coding problem: the prompt for a chat model, and the tests that the answer must pass."""

    prompt: str
    tests: str
    start: str = ""  # The code to complete, if there is any.
    function: str = ""  # The name of the unfinished function at the end of `start`.

    def program(self, answer: str) -> str:
        code = fenced[1] if (fenced := _FENCED.search(answer)) else answer
        if not self.start:
            return f"{code}\n{self.tests}\n"
        if re.search(rf"(?m)^def {self.function}\b", code):
            return f"{self.start}\n    pass\n{code}\n{self.tests}\n"
        return f"{self.start}{_UNINDENTED.split(code)[0]}\n{self.tests}\n"


def task(rows: Sequence[PromptRow], may_run: bool, can_chat: bool) -> Task:
    problems = parse_rows(rows, _read)
    asked = [
        PromptRow.asking(each.prompt)
        if can_chat
        else PromptRow(text=each.start or f'"""{each.prompt}"""\n')
        for each in problems
    ]
    if not may_run:
        return Task("agreement", "Agreement with high", asked, notes=[_NOT_RUN])
    sandbox.require_working()
    passes = cache(sandbox.passes)

    def mark(texts: Sequence[str]) -> Sequence[float]:
        pairs = zip(problems, texts, strict=True)
        return [passes(problem.program(text)) for problem, text in pairs]

    return Task("code", "Tests passed (pass@1)", asked, mark)


def _read(row: PromptRow) -> Problem:
    fields = row.fields
    if "test_list" in fields:
        tests = texts_in(row, "test_list")
        imports = texts_in(row, "test_imports") if fields.get("test_imports") else []
        prompt = f"{row.question}\nYour Python code must pass these tests:\n\n" + "\n".join(tests)
        setup = str(fields.get("test_setup_code") or "")
        return Problem(prompt, "\n".join([*imports, setup, *tests]))
    name, test = fields.get("entry_point"), fields.get("test")
    if not (isinstance(name, str) and name.isidentifier() and isinstance(test, str)):
        raise ValueError('code needs "test_list", or a "test" and the name of an "entry_point"')
    prompt = f"Complete this Python function.\n\n```python\n{row.question.strip()}\n```"
    return Problem(prompt, f"{test}\ncheck({name})", row.question, name)
