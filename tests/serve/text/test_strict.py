"""Which tokens must be exact at every rung."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mercury_serve.text.strict import StrictText

STRICT = StrictText("".join)  # Tokens here are strings.


@pytest.mark.parametrize(
    ("lead", "answer", "token", "expected"),
    [
        ("", "It costs ", "4", True),
        ("", "It costs 4.", " ", True),
        ("", "It costs 4 ", "e", False),
        ("", "Call `go", "(", True),
        ("", "Call `go` ", "n", False),
        ("", "```py\nx\n", "y", True),
        ("", "```py\nx\n```\n", "y", False),
        ("```\n", "x\n", "y", True),
        ("def f():\n  ", "  re", "t", True),
    ],
)
def test_numbers_and_code_are_strict_and_prose_is_not(lead, answer, token, expected):
    assert STRICT.after([*lead])([*answer], token) == expected


@given(
    st.lists(st.lists(st.sampled_from(["`", "``", "\n", "\n   ", "a", "1", "\n```"]), max_size=6))
)
def test_earlier_calls_do_not_change_the_rules_result(endings):
    rule, answer = STRICT.after(["```\n"]), []
    for ending in endings:
        answer = answer[:-2] + ending
        assert rule(answer, "a") == STRICT.after(["```\n"])(answer, "a")
