"""Instructions that a program can check, in IFEval's format. An answer must follow all those in its row."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.bench.tasks.task import Task, parse_rows, texts_in
from mercury_serve.text.datasets import PromptRow

Check = Callable[[str], bool]


def _holds(count: int, relation: str, bound: int) -> bool:
    return {"less than": count < bound, "at least": count >= bound}[relation]


def _count(pattern: str, text: str) -> int:
    return len(re.findall(pattern, text, re.IGNORECASE | re.MULTILINE))


def _parts(text: str, divider: str) -> list[str]:
    return [part.strip() for part in text.split(divider) if part.strip()]


def _listed(words: Sequence[str]) -> list[str]:
    return [re.escape(word) for word in ([words] if isinstance(words, str) else words)]


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"^```(?i:json)?|```$", "", text))
    except (ValueError, RecursionError):
        return False
    return True


def _paragraph_starts(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs, word = _parts(text, "\n\n"), re.escape(first_word)
    opening = "".join(paragraphs[nth_paragraph - 1 : nth_paragraph])
    return len(paragraphs) == num_paragraphs and bool(re.match(rf"(?i)\W*{word}\b", opening))


CHECKS: Mapping[str, Callable[..., Any]] = {
    "keywords:existence": lambda t, keywords: all(_count(word, t) for word in _listed(keywords)),
    "keywords:forbidden_words": lambda t, forbidden_words: (
        not any(_count(rf"\b{word}\b", t) for word in _listed(forbidden_words))
    ),
    "keywords:frequency": lambda t, keyword, relation, frequency: _holds(
        _count(re.escape(keyword), t), relation, frequency
    ),
    "keywords:letter_frequency": lambda t, letter, let_relation, let_frequency: _holds(
        _count(re.escape(letter), t), let_relation, let_frequency
    ),
    "length_constraints:number_words": lambda t, relation, num_words: _holds(
        _count(r"\w+", t), relation, num_words
    ),
    "length_constraints:number_sentences": lambda t, relation, num_sentences: _holds(
        len(re.split(r"(?<=[^\d\s][.!?])\s+", t)), relation, num_sentences
    ),
    "length_constraints:number_paragraphs": lambda t, num_paragraphs: (
        len(_parts(t, "***")) == num_paragraphs
    ),
    "length_constraints:nth_paragraph_first_word": _paragraph_starts,
    "detectable_content:number_placeholders": lambda t, num_placeholders: (
        _count(r"\[[^][\n]*\]", t) >= num_placeholders
    ),
    "detectable_content:postscript": lambda t, postscript_marker: _count(
        re.escape(postscript_marker), t
    ),
    "detectable_format:number_bullet_lists": lambda t, num_bullets: (
        _count(r"^[ \t]*[-*] ", t) == num_bullets
    ),
    "detectable_format:constrained_response": lambda t: re.search(
        r"My answer is (yes|no|maybe)\.", t
    ),
    "detectable_format:number_highlighted_sections": lambda t, num_highlights: (
        _count(r"\*+[^*\s][^*\n]*\*+", t) >= num_highlights
    ),
    "detectable_format:multiple_sections": lambda t, section_spliter, num_sections: (
        _count(rf"{re.escape(section_spliter)} ?\d+", t) >= num_sections
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:title": lambda t: _count(r"<<[^<>\n]*\w[^<>\n]*>>", t),
    "combination:two_responses": lambda t: (
        len(set(parts := _parts(t, "******"))) == len(parts) == 2
    ),
    "combination:repeat_prompt": lambda t, prompt_to_repeat: t.lower().startswith(
        prompt_to_repeat.strip().lower()
    ),
    "startend:end_checker": lambda t, end_phrase: (
        t.strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda t: len(t) > 1 and t[0] == t[-1] == '"',
    "change_case:capital_word_frequency": lambda t, capital_relation, capital_frequency: _holds(
        sum(word.isupper() for word in t.split()), capital_relation, capital_frequency
    ),
    "change_case:english_capital": lambda t: t.isupper(),
    "change_case:english_lowercase": lambda t: t.islower(),
    "punctuation:no_comma": lambda t: "," not in t,
}
"""Each check takes the stripped answer and the row's `kwargs`, and returns a true value if it passes."""

_BUILT_IN: Sequence[tuple[str, str, Mapping[str, Any]]] = (
    ("Use no commas.", "punctuation:no_comma", {}),
    ("Write in lowercase letters only.", "change_case:english_lowercase", {}),
    ('Use the word "garden".', "keywords:existence", {"keywords": ["garden"]}),
    ("Give exactly 3 bullet points.", "detectable_format:number_bullet_lists", {"num_bullets": 3}),
    ("Use fewer than 40 words.", "length_constraints:number_words", {"relation": "less than", "num_words": 40}),
    ('End with the words "Any questions?"', "startend:end_checker", {"end_phrase": "Any questions?"}),
    ("Add a postscript that starts with P.S.", "detectable_content:postscript", {"postscript_marker": "P.S."}),
    ("Give a title in double angular brackets, like <<this>>.", "detectable_format:title", {}),
    ('Never use the word "very".', "keywords:forbidden_words", {"forbidden_words": ["very"]}),
)  # fmt: skip


def with_instructions(questions: Sequence[str]) -> list[PromptRow]:
    return [
        replace(
            PromptRow.asking(f"{question} {words}"),
            fields={"instruction_id_list": [name], "kwargs": [given]},
        )
        for question, (words, name, given) in zip(questions, cycle(_BUILT_IN))
    ]


def task(rows: Sequence[PromptRow]) -> Task:
    parsed = parse_rows(rows, _read)
    kept = [(row, checks) for row, checks in zip(rows, parsed, strict=True) if checks]
    if not kept:
        raise MercuryError(f"no row has only instructions that can be checked: {', '.join(CHECKS)}")

    def mark(texts: Sequence[str]) -> Sequence[float]:
        pairs = zip(map(str.strip, texts), kept, strict=True)
        return [bool(t) and all(check(t) for check in checks) for t, (_, checks) in pairs]

    left = len(rows) - len(kept)
    notes = [f"Leaving out {left} rows with an instruction that cannot be checked"] if left else []
    asked = [row for row, _ in kept]
    return Task("instructions", "Instructions followed", asked, mark, notes=notes)


def _read(row: PromptRow) -> list[Check]:
    """Returns the row's checks, or none at all if any of its instructions is unknown."""
    names = texts_in(row, "instruction_id_list")
    arguments = row.fields.get("kwargs") or [{}] * len(names)
    if not isinstance(arguments, list) or len(arguments) != len(names):
        raise ValueError('"kwargs" must list an object for each instruction')
    if not CHECKS.keys() >= set(names):
        return []
    checks: list[Check] = []
    for name, given in zip(names, arguments, strict=True):
        try:
            # A data set saved as a table also has every other instruction's keys, as nulls.
            named = {key: _whole(value) for key, value in given.items() if value is not None}
            checks.append(partial(CHECKS[name], **named))
            checks[-1]("A trial answer.")
        except (TypeError, KeyError, AttributeError):
            raise ValueError(f'the "kwargs" of {name} do not fit it') from None
    return checks


def _whole(value: object) -> object:
    """Turns 3.0 back into 3, since a data set saved as a table holds its integers as floats."""
    if isinstance(value, float) and not value.is_integer():
        raise TypeError
    return int(value) if isinstance(value, float) else value
