"""Code checks. Tokens here are strings, and the model is a list of drafts in order of preference."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mercury_serve.text.answer import Answer, Detokenizer, StopConditions
from mercury_serve.text.code.checker import CodeChecker
from mercury_serve.text.code.context import code_task
from mercury_serve.text.code.names import unknown_names
from mercury_serve.text.code.syntax import check_syntax
from tests.support.checkpoints import EOS
from tests.support.servers import choice_of, joined

END = "<eos>"
PROGRAMS = {
    "python": 'def f(a,\n      b):\n    """é\n    """\n'
    "    try:\n        return [a +\n            b]\n    finally:\n        x = 1 + 2\n",
    "java": "class A {\n  /* é\n  */\n  int f() {\n    try {\n"
    "      return g(1 +\n        2);\n    }\n    finally {\n      x = 1 + 2;\n    }\n  }\n}\n",
    "javascript": "const s = `é\n${a}`;\ndo {\n  f(a ?\n    b :\n    c);\n} while (a);\nx = 1 + 2;\n",
    "typescript": "interface A {\n  a: string;\n}\ntype B =\n  | A\n  | null;\nx = 1 + 2;\n",
    "go": "package a\nvar s = `é\n`\nfunc f() int {\n"
    "\tswitch {\n\tcase a &&\n\t\tb:\n\t}\n\tx = 1 + 2\n\treturn x\n}\n",
    "cpp": "#if A\n#include <map>\n#endif\ntemplate <class T>\nint f() {\n  if (a)\n    x = 1 + 2;\n}\n",
}


@pytest.mark.parametrize(("language", "program"), PROGRAMS.items())
def test_unfinished_code_has_no_fault_and_broken_code_is_located(language, program):
    lines = program.splitlines(keepends=True)
    assert [
        check_syntax(language, "".join(lines[:count])).fault for count in range(len(lines))
    ] == [None] * len(lines)
    assert check_syntax(language, program).is_whole
    broken = program.replace("1 + 2", "1 + ] 2")
    assert check_syntax(language, broken).fault == broken.index("] 2")


def write(
    *drafts, language="python", limit=200, has_time=True, group=3, stop=(), before=None, after=""
):
    """Returns the text that is sent, and the report. With no draft left, the model writes lines of `?`."""
    rules = StopConditions(limit, [END], stop)
    review = CodeChecker(
        code_task(language, before, after), Answer(Detokenizer("".join), rules), lambda _: has_time
    )
    drafts, pieces = [[*draft, END] for draft in drafts], []
    while not review.answer.finish_reason:
        tokens = list(review.tokens)
        for _ in range(group):
            at, banned = len(tokens), review.bans.get(tuple(tokens), ())
            fitting = (
                d[at] for d in drafts if d[:at] == tokens and at < len(d) and d[at] not in banned
            )
            tokens.append(next(fitting, "?\n"))
        pieces += review.push(tokens[len(review.tokens) :])
    assert len(pieces) == review.answer.num_tokens
    return "".join(pieces), review.report()


@pytest.mark.parametrize("group", [1, 4, 99])
def test_a_broken_span_is_written_again_and_never_sent(group):
    good = "    a = 1\n    return [a]\n"
    text, report = write("    a = 1\n    return [a)\n", good, before="def f():\n", group=group)
    assert (text, report.valid, report.reopened) == (good, True, 1)


def test_an_answer_may_not_end_inside_a_block():
    text, report = write("int f() {\n", "int f() {\n}\n", language="cpp")
    assert (text, report.valid) == ("int f() {\n}\n", True)


@pytest.mark.parametrize("has_time", [True, False])
def test_code_that_cannot_be_repaired_is_sent_as_first_written(has_time):
    draft = "a = 1\nb = ]\nc = ]\n"
    text, report = write(draft, before="", has_time=has_time, limit=40)
    assert (text, report.valid, report.reopened > 0) == (draft, False, has_time)


@pytest.mark.parametrize(
    ("draft", "task", "expected"),
    [
        ("if a:\nb\n     c\n\td\n", {"before": ""}, "if a:\n    b\n    c\n    d\n"),
        ("```python\n    return 1\n", {"before": "def f():\n"}, "    return 1\n"),
        ("So (:\n```\nx = 1", {}, "So (:\n```python\nx = 1\n```"),
        ("```py\n  x = 1\n```\n```\n) out\n```\nBye (", {}, None),
        ("```python\n>>> f(\n```", {}, None),
        ("1, 2", {"before": "x = f(", "after": ")\n"}, None),
        (
            "  return 1;",
            {"before": "  }\n}\nfunction f() {\n", "after": "\n}\n", "language": "javascript"},
            None,
        ),
    ],
)
def test_indentation_and_fences_are_repaired_and_valid_text_is_unchanged(draft, task, expected):
    text, report = write(draft, **task)
    assert (text, report.reopened) == (expected or draft, 0)
    assert report.valid is not False


def test_only_a_stop_string_within_a_block_excuses_an_open_one():
    drafts = "if a:\n\ndef", "if a:\n\n b\n\ndef"
    assert write(*drafts, before="", stop=["\n"])[0] == "if a:"
    assert write(*drafts, before="", stop=["\ndef"])[0] == "if a:\n\n b\n"


def test_code_after_a_broken_prompt_is_left_alone():
    assert write("  y = ]\n", before="x = ]\n") == ("  y = ]\n", (None, 0, ()))


def test_code_that_the_limit_cuts_is_not_made_to_look_whole():
    text, report = write("```python\na = 1\nif a:\n    b = [1, 2]", limit=32)
    assert (text, report.valid) == ("```python\na = 1\nif a:\n    b = [1", False)


FRAGMENTS = [
    "```",
    "python",
    "\n",
    "\n    ",
    "def f():",
    "x",
    "(",
    ")",
    ":\n",
    "{",
    "}\n",
    "'",
    "\n)\n",
    "é",
    "\0",
]


@given(
    st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=12), min_size=1, max_size=3),
    st.sampled_from(["python", "java"]),
    st.sampled_from([None, "", "def f(", "```\n"]),
)
def test_any_answer_ends_and_steps_do_not_matter(drafts, language, before):
    ways = (
        write(*drafts, language=language, before=before, limit=20, group=group) for group in (1, 5)
    )
    assert next(ways) == next(ways)


def test_names_that_the_standard_library_lacks():
    source = (
        "import os, math as m, antigravity, numpy\nfrom itertools import chain, flatten\n"
        "from datetime import datetime\nimport urllib.parse\nimport collections.trees\n"
        "def f(string, n=m.tau):\n    antigravity.x, numpy.y, string.z, datetime.now(), urllib.parse.quote\n"
        "    return os.path.glue(m.square(n), os.path.join, re.grep(\n"
    )
    assert unknown_names(source) == [
        "collections.trees",
        "itertools.flatten",
        "math.square",
        "os.path.glue",
        "re.grep",
    ]
    assert unknown_names("math.old\nmath.new\n", start=9) == ["math.new"]


@pytest.mark.parametrize("quality", ["high", "instant"])
def test_over_http_a_span_is_reopened_unless_the_deadline_forbids(serve_script, quality):
    server, loop = serve_script([*b'import re\nre.grep("a\n")\n', EOS])
    ask = {"code_language": "python", "temperature": 0, "quality": quality}
    answer = choice_of(server.chat(**ask))
    assert (
        answer["message"]["content"] == joined(server.events(**ask)) == 'import re\nre.grep("a?")\n'
    )
    assert (answer["code_checks"]["valid"], answer["code_checks"]["unknown_names"]) == (
        True,
        ["re.grep"],
    )
    loop.backend.seconds_per_pass = 0.6
    late = choice_of(server.chat(**ask, deadline_ms=1000))
    assert (late["code_checks"]["valid"], late["code_checks"]["reopened"]) == (False, 0)
