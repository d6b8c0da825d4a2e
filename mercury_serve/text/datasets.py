"""Reads the prompt files that `convert`, `optimize`, `bench` and `eval` take."""

import io
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from mercury_engines import MercuryError
from mercury_engines.files import read_text
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.messages import Message
from mercury_serve.readers import jsonl_objects
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.tokenizer import Tokenizer

_TEXT_WINDOW = 192  # Tokens.
_SHAPES = 'each line must be a JSON object with "messages", "prompt" or "text"'


@dataclass(frozen=True)
class PromptRow:
    """One row of a prompt file: a conversation to answer, or else a text to continue."""

    messages: tuple[Message, ...] = ()
    text: str = ""
    answer: str | None = None
    """The correct answer, if the row gives one."""
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The whole row, as the file has it."""
    reply: str = ""
    """The whole answer that the row comes with: a last turn of the assistant, or a field of text."""

    @classmethod
    def asking(cls, question: str) -> "PromptRow":
        return cls((Message(role="user", content=question),))

    @property
    def question(self) -> str:
        return self.messages[-1].content if self.messages else self.text

    @property
    def system(self) -> str:
        has_one = self.messages and self.messages[0].role == "system"
        return self.messages[0].content if has_one else ""

    def rephrased(self, question: str) -> "PromptRow":
        if not self.messages:
            return replace(self, text=question)
        return replace(self, messages=(*self.messages[:-1], *PromptRow.asking(question).messages))

    def token_ids(self, tokenizer: Tokenizer) -> list[int]:
        if self.messages:
            return tokenizer.encode_chat(self.messages)
        return tokenizer.encode_text(self.text)

    def prompts(self, tokenizer: Tokenizer, room: int) -> list[list[int]]:
        """Returns prompts for training or calibration. A long text is cut into several, of at most `room`."""
        if not self.messages:
            ids, window = tokenizer.encode_text(self.text), min(_TEXT_WINDOW, room)
            return [ids[start : start + window] for start in range(0, len(ids), window)]
        if tokenizer.has_template:
            return [tokenizer.encode_chat(self.messages)]
        return [tokenizer.encode_text("\n\n".join(message.content for message in self.messages))]


def read_rows(path: Path) -> list[PromptRow]:
    """Reads JSON Lines, or a `.txt` or `.md` file with one text per paragraph."""
    if path.suffix.lower() in (".txt", ".md"):
        paragraphs = map(str.strip, re.split(r"\n\s*\n", read_text(path)))
        rows = [PromptRow(text=paragraph) for paragraph in paragraphs if paragraph]
    else:
        rows = []
        for number, fields in jsonl_objects(io.StringIO(read_text(path))):
            try:
                if isinstance(fields, ApiError):
                    raise ValueError(f"{fields}; {_SHAPES}")
                rows.append(_row(fields))
            except (ValueError, ApiError) as error:
                raise MercuryError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise MercuryError(f"{path} holds no prompts")
    return rows


def starter_prompts() -> list[str]:
    groups = yaml.safe_load(Path(__file__).with_name("starter_prompts.yaml").read_bytes())
    return [
        template.format(subject)
        for group in groups.values()
        for template in group["templates"]
        for subject in group["subjects"].split(", ")
    ]


def _row(fields: dict[str, Any]) -> PromptRow:
    answer = None if fields.get("answer") is None else str(fields["answer"])
    replies = (fields.get(name) for name in ("response", "completion", "answer"))
    reply = next((each for each in replies if isinstance(each, str) and each.strip()), "")
    if isinstance(fields.get("messages"), list):
        messages = [Message.parse(message) for message in fields["messages"]]
        while messages and messages[-1].role == "assistant":
            reply = messages.pop().content
        if messages:
            return PromptRow(tuple(messages), answer=answer, fields=fields, reply=reply)
    for key in ("prompt", "question", "text"):
        if isinstance(fields.get(key), str) and fields[key].strip():
            row = PromptRow(text=fields[key]) if key == "text" else PromptRow.asking(fields[key])
            return replace(row, answer=answer, fields=fields, reply=reply)
    raise ValueError(_SHAPES)


def calibration_prompts(
    rows: Sequence[PromptRow] | None, text: ModelText, count: int, answer_tokens: int
) -> list[list[int]]:
    """Samples `rows`, or the built-in prompts if None. It shuffles, as files are often sorted by topic."""
    room = text.limits.max_model_len - answer_tokens
    if room < 1:
        raise MercuryError(
            f"answers of {answer_tokens} tokens leave no room in a context of {text.limits.max_model_len}"
        )
    shuffled = list(map(PromptRow.asking, starter_prompts()) if rows is None else rows)
    random.Random(0).shuffle(shuffled)
    prompts: list[list[int]] = []
    for row in shuffled:
        if len(prompts) >= count:
            break
        prompts += (ids for ids in row.prompts(text.tokenizer, room) if 0 < len(ids) <= room)
    if len(prompts) < 2:
        raise MercuryError(
            f"calibration needs at least two prompts that fit in {room} tokens, and has {len(prompts)}"
        )
    return prompts[:count]
