"""Where an answer ends. Tokens here are byte strings, so any character can be split anywhere."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mercury_serve.text.answer import Answer, Detokenizer, StopConditions

EOS = b"<eos>"


def decode(tokens):
    return b"".join(token for token in tokens if token != EOS).decode(errors="replace")


def run(steps, max_tokens=99, stop=(), before=()):
    answer = Answer(Detokenizer(decode, before), StopConditions(max_tokens, [EOS], stop))
    return ["".join(answer.push(step)) for step in steps], answer.num_tokens, answer.finish_reason


def reference(tokens, max_tokens, stop):
    """Decode every prefix from scratch, and take the first at which something ends the answer."""
    for count in range(1, len(tokens) + 1):
        text = b"".join(t for t in tokens[:count] if t != EOS).decode(errors="ignore")
        if starts := [text.index(string) for string in stop if string in text]:
            return text[: min(starts)], count, "stop"
        if tokens[count - 1] == EOS:
            return text, count, "stop"
        if count == max_tokens:
            return text, count, "length"
    raise AssertionError("the tokens end with EOS")


def pieces(data, items):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(items)))) | {0, len(items)})
    return [items[start:end] for start, end in pairwise(cuts)]


@settings(max_examples=600)
@given(
    st.text("ab é😀", max_size=14),
    st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=3),
    st.integers(1, 30),
    st.data(),
)
def test_the_end_is_the_same_however_bytes_fall_into_tokens_and_steps(text, stop, limit, data):
    tokens = [*pieces(data, text.encode()), EOS, b"after"]
    deltas, count, reason = run(pieces(data, tokens), limit, stop)
    assert ("".join(deltas), count, reason) == reference(tokens, limit, stop)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(5, (["ab"], 3, "stop")), (3, (["ab"], 3, "stop")), (2, (["ab"], 2, "length"))],
)
@pytest.mark.parametrize("end", [b"STOP", EOS])
def test_the_earliest_event_wins(end, limit, expected):
    assert run([[b"a", b"b", end, b"c", b"d", b"e"]], limit, ["STOP"]) == expected


def test_a_false_start_is_held_and_then_released():
    assert run([[b"x ST"], [b"O"], [b"W S"], [EOS]], stop=["STOP"]) == (
        ["x ", "", "STOW ", "S"],
        4,
        "stop",
    )


def test_a_broken_byte_in_the_middle_does_not_hold_up_the_rest():
    assert run([[b"a\xff"], [b"b"], [b"c"]])[0] == ["a", "\ufffdb", "c"]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated():
    assert run([[b"\xa9!"]], before=[b"caf", b"\xc3"])[0] == ["é!"]


def test_a_decoder_that_drops_a_leading_space_keeps_the_spaces_between_words():
    def stripping(tokens):
        return decode(tokens).removeprefix(" ")

    fresh, continued = Detokenizer(stripping), Detokenizer(stripping, [b"Say"])
    words = [b" one", EOS, b" two", b" three"]
    assert "".join(map(fresh.push, words)) == "one two three"
    assert "".join(map(continued.push, words)) == " one two three"
