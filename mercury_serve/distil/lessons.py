"""Turns rows into the token ids that a block conversion trains on."""

import re
from collections.abc import Sequence
from functools import cache

from mercury_engines import MercuryError
from mercury_engines.convert.block.examples import Lesson, common_length
from mercury_serve.protocol.messages import Message
from mercury_serve.text.datasets import PromptRow
from mercury_serve.text.model_text import ModelText

_SAME_WORDS = 0.6


def lessons_of(rows: Sequence[PromptRow], text: ModelText, answer_tokens: int) -> list[Lesson]:
    """Leaves out the prompts that leave no room for an answer."""
    tokenizer, room = text.tokenizer, text.limits.max_model_len - answer_tokens

    @cache
    def opening(system: str) -> list[int]:
        turns = [Message(role="system", content=system)] if system else []
        return tokenizer.encode_chat([*turns, Message(role="user", content="")])

    lessons = []
    for row in rows:
        for prompt in filter(lambda ids: 0 < len(ids) <= room, row.prompts(tokenizer, room)):
            is_chat = row.messages and tokenizer.has_template
            prefix = common_length([prompt, opening(row.system)]) if is_chat else 0
            left = text.limits.max_model_len - len(prompt) - 1
            answer = _ended(row, text)[: max(1, left)] if row.reply else None
            lessons.append(Lesson(prompt, answer, prefix))
    return lessons


def _ended(row: PromptRow, text: ModelText) -> list[int]:
    """Returns the row's reply, and the token with which the chat template ends a turn, unless it was cut."""
    tokenizer, stops = text.tokenizer, text.limits.stop_token_ids
    turns = [Message(role="user", content="?"), Message(role="assistant", content=".")]
    chat = (
        tokenizer.encode_chat(turns, add_generation_prompt=False) if tokenizer.has_template else []
    )
    ending = [token for token in chat if token in stops][-1:] or sorted(stops)[:1]
    was_cut = row.fields.get("finish_reason") == "length"
    return tokenizer.encode_text(row.reply, False) + ([] if was_cut else ending)


def unlike(rows: Sequence[PromptRow], excluded: Sequence[PromptRow]) -> list[PromptRow]:
    """Returns the rows whose question does not have most of its words in common with an excluded one."""
    others = [_words(row.question) for row in excluded]

    def is_new(words: set[str]) -> bool:
        return all(len(words & other) <= _SAME_WORDS * len(words | other) for other in others)

    return [row for row in rows if is_new(_words(row.question))]


def _words(question: str) -> set[str]:
    return set(re.findall(r"\w+", question.casefold()))


def spare_token(text: ModelText) -> int:
    """Returns a token that no text or chat template produces, to be the mask."""
    spare = set(text.tokenizer.spare_ids(text.limits.vocab_size)) - text.limits.stop_token_ids
    if not spare:
        raise MercuryError(
            "the model has no unused special token to be the mask; name one with --mask-token-id"
        )
    return max(spare)
