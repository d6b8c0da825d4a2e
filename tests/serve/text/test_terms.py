"""Glossaries and the filter, on text that arrives in any pieces."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mercury_serve.protocol.access import FilterSettings
from mercury_serve.text.terms.content_filter import ContentFilter, StreamFilter
from mercury_serve.text.terms.glossary import GlossaryRewriter, Spellings

SPELLINGS = Spellings(
    {"Acme Pay": "Acme Pay", "acme": "the firm", "C++": "cpp", "東京": "Tokyo", "a": "a a"}
)


def through(stage, pieces):
    return "".join(map(stage.push, pieces)) + stage.push("", final=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ACME  pay, acme payment, Acme.", "Acme Pay, the firm payment, The firm."),
        ("acmes, macme", "acmes, macme"),
        ("c++17 in 東京都", "cpp17 in Tokyo都"),
        ("a", "a a"),
    ],
)
def test_whole_terms_are_rewritten_once_and_the_longest_wins(text, expected):
    assert (
        through(GlossaryRewriter(SPELLINGS), [text])
        == through(GlossaryRewriter(SPELLINGS), text)
        == expected
    )


@given(st.lists(st.sampled_from(["ac", "me", " ", "pay", "a", "c++", "東", "京", "."])))
def test_a_glossary_gives_the_same_text_however_it_is_split(pieces):
    assert through(GlossaryRewriter(SPELLINGS), pieces) == through(
        GlossaryRewriter(SPELLINGS), ["".join(pieces)]
    )


RULES = ContentFilter(FilterSettings(words=["no go"], patterns=[r"\bcat\b", r"x\d+y", r"n.*z|o1"]))


@given(st.lists(st.sampled_from(["no", " ", "go", "c", "at", "s", "x", "1", "y", "z", "\n"])))
def test_the_filter_trips_on_pieces_as_on_the_whole_and_leaks_nothing(pieces):
    text, stream, sent = "".join(pieces), StreamFilter(RULES), ""
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        sent += "" if stream.tripped else stream.push(piece, final)
    found = RULES.find(text, 0, final=True)
    assert stream.tripped == bool(found)
    assert text[: found.start].startswith(sent) if found else sent == text


def test_a_word_after_an_escape_in_json_is_found():
    assert RULES.refuses([r'{"a": "so\nno go"}'])
