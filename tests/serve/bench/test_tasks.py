import json
import socket
from statistics import fmean

import pytest
from typer.testing import CliRunner

from mercury_engines import MercuryError
from mercury_serve.bench.tasks import sandbox
from mercury_serve.bench.tasks.catalogue import make_task
from mercury_serve.bench.tasks.choices import chosen
from mercury_serve.bench.tasks.instructions import CHECKS
from mercury_serve.cli.main import app
from mercury_serve.text.datasets import PromptRow, read_rows

DOUBLING = {
    "prompt": 'import math\n\ndef double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "test": "def check(f):\n    assert f(4) == 8",
}
ADDING = {"text": "Add two numbers.", "test_list": ["assert add(1, 2) == 3"], "test_setup_code": ""}


@pytest.fixture
def task_of(tmp_path):
    def make(*rows, **options):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return make_task(read_rows(tmp_path / "rows.jsonl"), **options)

    return make


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("B", 1),
        ("(C) Rome", 2),
        ("**A.** Paris", 0),
        ("The answer is B because it is", 1),
        ("The correct answer is: A", 0),
        ("A city such as Rome", 2),
        ("I think it is oslo.", 1),
        ("A. Paris\nB. Oslo\nC. Rome", None),
        ("The answer is F.", None),
        ("", None),
    ],
)
def test_a_choice_is_read_from_its_letter_or_its_words(text, index):
    assert chosen(text, ["Paris", "Oslo", "Rome"]) == index


def test_choices_are_listed_and_marked_by_index_or_letter(task_of):
    row = {"question": "Which?", "choices": ["p", "q", "r", "s"]}
    task = task_of(row | {"answer": 0}, *(row | {"answer": each} for each in ("c", "3", 1.0)))
    assert (task.name, task.chance) == ("choices", 0.25)
    assert task.rows[0].question.startswith("Which?\n\nA. p\nB. q\nC. r\nD. s\n")
    assert fmean(task.mark(["A", "C", "A", "B"])) == pytest.approx(3 / 4)


CASES = [
    ("keywords:existence", {"keywords": ["cat", "c++"]}, "A Cat in C++", "a cat"),
    ("keywords:forbidden_words", {"forbidden_words": ["very"]}, "everyone", "Very good"),
    (
        "keywords:frequency",
        {"keyword": "a b", "relation": "at least", "frequency": 2},
        "a b A b",
        "a b",
    ),
    (
        "keywords:letter_frequency",
        {"letter": "z", "let_relation": "less than", "let_frequency": 2},
        "zoo",
        "Zoz",
    ),
    ("length_constraints:number_words", {"relation": "less than", "num_words": 3}, "a, b", "a b c"),
    (
        "length_constraints:number_sentences",
        {"relation": "at least", "num_sentences": 2},
        "Hi. Go!",
        "1. Go.",
    ),
    ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, "a\n***\nb", "a\n\nb"),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2.0, "first_word": "so"},
        "a\n\nSo, b",
        "so\n\nsome",
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[a] [b]", "[a]"),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, "a\np.s. b", "PxSx"),
    (
        "detectable_format:number_bullet_lists",
        {"num_bullets": 2},
        "* a\n- b\n**c**",
        "* a\n* b\n* c",
    ),
    ("detectable_format:constrained_response", {}, "My answer is no.", "No."),
    (
        "detectable_format:number_highlighted_sections",
        {"num_highlights": 2},
        "*a* **b**",
        "* a\n* b",
    ),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 Part 2",
        "Part 1",
    ),
    ("detectable_format:json_format", {}, '```json\n{"a": 1}\n```', "{a}"),
    ("detectable_format:title", {}, "<<A>> b", "<< >>"),
    ("combination:two_responses", {}, "a ****** b", "a ****** a"),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Why?"}, "why? So.", "So. Why?"),
    ("startend:end_checker", {"end_phrase": "Bye."}, "Well. bye.", "Bye. Well."),
    ("startend:quotation", {}, '"a"', '"'),
    (
        "change_case:capital_word_frequency",
        {"capital_relation": "at least", "capital_frequency": 2},
        "GO ON",
        "GO On",
    ),
    ("change_case:english_capital", {}, "A 1", "Ab"),
    ("change_case:english_lowercase", {}, "a 1", "Ab"),
    ("punctuation:no_comma", {}, "a b", "a, b"),
]


def test_every_instruction_passes_one_answer_and_fails_another(task_of):
    assert [case[0] for case in CASES] == list(CHECKS)
    for name, given, good, bad in CASES:
        task = task_of(
            {"prompt": "?", "instruction_id_list": [name], "kwargs": [given | {"other": None}]}
        )
        assert [fmean(task.mark([text])) for text in (good, bad, " ")] == [1, 0, 0], name


def test_rows_that_cannot_be_checked_are_left_out_with_a_note(task_of):
    rows = [
        {"prompt": "?", "instruction_id_list": [n]} for n in ("punctuation:no_comma", "language:x")
    ]
    task = task_of(*rows)
    assert (len(task.rows), "1 rows" in task.notes[0]) == (1, True)
    assert len(make_task(None, "instructions", limit=20).rows) == 20


def test_a_passage_is_on_topic_if_it_is_nearest_its_own_question_and_new():
    subjects = ["volcanoes", "violins", "taxes", "otters"]
    task = make_task([PromptRow.asking(f"Tell me about {each}") for each in subjects], "on-topic")

    def passage(subject, mark):
        return " ".join([subject, *(f"{mark}{number}" for number in range(39))]) + " "

    def score(second):
        return fmean(task.mark([passage(s, "a") + second(s) for s in subjects]))

    assert score(lambda subject: passage(subject, "b")) == 1
    assert score(lambda subject: passage(subject, "a")) == 0.5
    assert score(lambda subject: passage("tell", "b")) == 0.5
    assert score(lambda subject: passage("otters", "b")) == 0.625


@pytest.mark.parametrize(
    ("row", "answer", "passed"),
    [
        (DOUBLING, "    return 2 * x\n\nprint(double(1) / 0)", 1),
        (DOUBLING, "Here:\n```python\ndef double(x):\n    return math.floor(x + x)\n```\nDone.", 1),
        (DOUBLING, "```python\ndef double(x):\n    return x * x\n```", 0),
        (DOUBLING, "```\ndef double(x): ...\nimport os; os._exit(0)\n```", 0),
        (ADDING, "```python\nfrom collections import Counter\nadd = lambda a, b: a + b", 1),
        (ADDING, "raise SystemExit(0)", 0),
    ],
)
def test_code_passes_only_if_its_tests_run_to_their_end(task_of, row, answer, passed):
    assert fmean(task_of(row, run_code=True).mark([answer])) == passed


# Each has a trait of HumanEval's rows: imports, a helper in the prompt, or a test that uses either.
PROBLEMS = [
    (
        "from typing import List\n\n\ndef solve(xs: List[int]) -> int:\n    "
        '"""Their range.\n    >>> solve([1, 4])\n    3\n    """\n',
        "    low = min(xs)\n\n    return max(xs) - low\n",
        "METADATA = {}\n\n\ndef check(candidate):\n    assert candidate([5, 2, 9]) == 7\n",
    ),
    (
        '\n\ndef hide(text):\n    return text[::-1]\n\n\ndef solve(text):\n    """Undoes hide."""\n',
        "    return hide(text)\n",
        "def check(candidate):\n    import random\n    text = str(random.random())\n"
        "    assert candidate(hide(text)) == text\n",
    ),
    (
        '\ndef solve(text):\n    """Its hash ➞ in hex."""\n',
        "    import hashlib\n    def digest(data):\n        return hashlib.sha256(data).hexdigest()\n"
        "    return digest(text.encode())\n",
        "def check(candidate):\n    print('testing')\n    assert candidate('')[:4] == 'e3b0'\n",
    ),
]


def test_the_bodies_that_solve_problems_of_humanevals_kind_pass_and_others_fail(task_of):
    rows = [{"prompt": p, "entry_point": "solve", "test": test} for p, _, test in PROBLEMS]
    task = task_of(*rows, run_code=True)
    assert list(task.mark([solution for _, solution, _ in PROBLEMS])) == [1, 1, 1]
    assert list(task.mark(["    return ''\n"] * 3)) == [0, 0, 0]


def test_code_has_no_network_changes_no_file_and_starts_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    (kept := tmp_path / "kept").write_text("whole")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for attempt in (
            f"socket.socket().connect({ours.getsockname()})",
            f"open({str(kept)!r}, 'w')",
            f"open({str(tmp_path / 'new')!r}, 'x')",
            f"os.remove({str(kept)!r})",
            "os.fork()",
            "os.kill(os.getpid(), 0)",
            "bytearray(2**31)",
            "os.environ['SECRET']",
        ):
            refused = "except (PermissionError, MemoryError, KeyError): pass\nelse: 1 / 0"
            assert sandbox.passes(f"import os, socket\ntry: {attempt}\n{refused}"), attempt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]
    monkeypatch.setattr(sandbox, "SECONDS", 1)
    assert not sandbox.passes("while True: pass")


@pytest.mark.parametrize(("flags", "name"), [("", "agreement"), ("--run-code", "code")])
def test_code_is_run_only_on_the_flag(llama, tmp_path, monkeypatch, flags, name):
    ran = []
    monkeypatch.setattr(sandbox, "passes", lambda program: ran.append(program) or not program)
    (tmp_path / "d.jsonl").write_text(json.dumps(DOUBLING))
    command = f"eval {llama} --data {tmp_path}/d.jsonl --max-tokens 4 --plot {tmp_path}/p.svg --json {flags}"
    report = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert (report["task"], any("check(double)" in program for program in ran)) == (
        name,
        bool(flags),
    )


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"question": "?", "choices": ["a", "b"], "answer": 2}, {}, "row 1: .*a letter up to B"),
        ({"question": "?", "choices": "ab", "answer": 0}, {}, '"choices" must be a list'),
        ({"prompt": "?", "instruction_id_list": ["keywords:existence"]}, {}, "do not fit it"),
        ({"prompt": "?", "instruction_id_list": ["other"]}, {}, "can be checked"),
        ({"prompt": "?", "entry_point": "a b", "test": ""}, {}, "entry_point"),
        ({"prompt": "?"}, {"kind": "gsm8k"}, "must hold a number"),
        ({"prompt": "?"}, {"kind": "on-topic"}, "needs 4 or more"),
        ({"prompt": "?"}, {"run_code": True}, "HumanEval's or MBPP's"),
    ],
)
def test_a_row_that_is_not_of_its_task_is_refused(task_of, row, options, cause):
    with pytest.raises(MercuryError, match=cause):
        task_of(row, **options)


def test_code_sees_the_standard_library_and_an_empty_folder(tmp_path):
    (tmp_path / "secret").write_text("mine")
    assert sandbox.passes(
        "import os, hashlib, decimal, json, sqlite3\nassert os.listdir() == []\nhashlib.md5()"
    )
    for attempt in (
        f"open({str(tmp_path / 'secret')!r})",
        f"os.listdir({str(tmp_path)!r})",
        "open('/proc/self/maps')",
        f"open({pytest.__file__!r})",
    ):
        assert sandbox.passes(
            f"import os\ntry: {attempt}\nexcept PermissionError: pass\nelse: assert False"
        ), attempt
