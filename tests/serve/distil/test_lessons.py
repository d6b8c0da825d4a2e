"""The text of a block conversion: rows' own answers, the teacher's questions, and what is kept out."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mercury_engines import MercuryError
from mercury_serve.config import Settings
from mercury_serve.distil.lessons import lessons_of, spare_token, unlike
from mercury_serve.distil.questions import facts_in, write_questions
from mercury_serve.text.datasets import PromptRow, read_rows
from mercury_serve.text.model_text import ModelText
from tests.support.checkpoints import EOS, MASK, VOCAB_SIZE

ASKED = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def text(llama):
    return ModelText.load(Settings(model=str(llama)))


def rows_of(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_rows(folder / "rows.jsonl")


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"messages": ASKED}, None),
        ({"messages": [*ASKED, {"role": "assistant", "content": "Hello!"}]}, [*b"Hello!", EOS]),
        ({"messages": ASKED, "response": "Hel", "finish_reason": "length"}, [*b"Hel"]),
        ({"messages": ASKED, "response": None, "error": "failed"}, None),
        ({"messages": ASKED, "answer": "<|mask|>"}, [*b"<|mask|>", EOS]),
        ({"messages": ASKED, "answer": ["one", "of these"]}, None),
    ],
)
def test_a_row_that_has_its_answer_keeps_it_whole(text, tmp_path, row, answer):
    (lesson,) = lessons_of(rows_of(tmp_path, row), text, answer_tokens=4)
    assert lesson.answer == answer
    assert (
        bytes(token for token in lesson.prompt[: lesson.prefix] if token < 256)
        == b"system\nBe kind.\nuser\n"
    )


def test_questions_like_the_excluded_ones_are_left_out():
    asked = [
        "how long does a TRANSFER take",
        "How long does a transfer take now?",
        "How long is a card good?",
    ]
    kept = unlike(
        list(map(PromptRow.asking, asked)), [PromptRow.asking("How long does a transfer take?")]
    )
    assert [row.question for row in kept] == asked[2:]


def test_the_mask_is_a_token_that_nothing_writes(text):
    assert spare_token(text) == VOCAB_SIZE - 1
    unpadded = replace(text, limits=replace(text.limits, vocab_size=MASK + 1))
    assert spare_token(unpadded) == MASK
    stops = frozenset(range(256, MASK + 1))
    with pytest.raises(MercuryError, match="--mask-token-id"):
        spare_token(replace(unpadded, limits=replace(unpadded.limits, stop_token_ids=stops)))


def test_facts_are_lines_or_the_sentences_of_a_long_one():
    sentences = [f"Rule {n} says that a fee of 2.50 is due in the end." for n in range(8)]
    assert facts_in("Policy:\n\n- We open at nine. We close at five.\n" + " ".join(sentences)) == [
        "We open at nine. We close at five.",
        *sentences,
    ]


def test_every_system_prompt_and_every_fact_gets_questions(text, tmp_path):
    text = replace(text, limits=replace(text.limits, max_model_len=2000))
    common, rare = (
        "The first rule is this one.\nThe second rule is that one.",
        "A rule that few rows have.",
    )

    def write(task, asked):
        """It asks about the fact that it was given, and fails to end one answer."""
        prompts = [text.tokenizer.decode(prompt) for prompt, _ in asked]
        facts = [prompt.rpartition("Fact: ")[2].partition(".")[0] for prompt in prompts]
        answers = [[*f"{fact}?".encode(), EOS] for fact in facts]
        answers[-1].pop()
        return [SimpleNamespace(tokens=torch.tensor(answer)) for answer in answers]

    chats = [[{"role": "system", "content": s}, ASKED[1]] for s in [common] * 9 + [rare]]
    rows = rows_of(
        tmp_path, {"prompt": "No system prompt"}, *({"messages": chat} for chat in chats)
    )
    written = write_questions(SimpleNamespace(write=write), text, rows, 20, 0)
    assert sorted((row.system, row.question) for row in written) == [
        *[(rare, "A rule that few rows have?")] * 5,
        *[(common, "The first rule is this one?")] * 7,
        *[(common, "The second rule is that one?")] * 7,
    ]
