"""The prompts whose answers calibrate a quantised model."""

import random
from collections.abc import Sequence

from mercury_engines import MercuryError
from mercury_serve.text.datasets import Row, starter_prompts
from mercury_serve.text.model_text import ModelText

USUAL_PROMPTS = 128


def calibration_prompts(
    rows: Sequence[Row] | None, text: ModelText, count: int, answer_tokens: int
) -> list[list[int]]:
    """Drawn evenly, since files are often sorted by topic. With no rows, from the built-in ones."""
    room = text.limits.max_model_len - answer_tokens
    if room < 1:
        raise MercuryError(
            f"answers of {answer_tokens} tokens leave no room in a context of {text.limits.max_model_len}"
        )
    shuffled = list(map(Row.asking, starter_prompts()) if rows is None else rows)
    random.Random(0).shuffle(shuffled)
    prompts: list[list[int]] = []
    for row in shuffled:
        if len(prompts) >= count:
            break
        prompts += (
            prompt for prompt in row.prompts(text.tokenizer, room) if 0 < len(prompt) <= room
        )
    if len(prompts) < 2:
        raise MercuryError(
            f"calibration needs at least two prompts that fit in {room} tokens, and has {len(prompts)}"
        )
    return prompts[:count]
