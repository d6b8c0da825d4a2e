"""Has the teacher write the questions that users might ask about each system prompt."""

import random
import re
from collections import Counter
from collections.abc import Sequence

from mercury_engines import Sampling
from mercury_engines.convert.block.teacher import Teacher
from mercury_serve.protocol.messages import Message
from mercury_serve.text.datasets import PromptRow
from mercury_serve.text.model_text import ModelText

QUESTION_TOKENS = 40
LONGEST_REQUEST = 256
"""In tokens, about the most that asking for a question takes, with the question."""
_MAX_FACT_CHARACTERS = 300
_MIN_FACT_CHARACTERS = 20
_TASK = "Write a question that a customer asks a help desk, and that the given fact answers."
_FACTS = (
    "Orders over 50 euros ship free. Smaller ones cost 4 euros to ship.",
    "The pool opens at 7 and closes at 21. Children under 12 need an adult.",
    "To reset the router, hold the red button for 10 seconds.",
)
# Each style is shown by one question about each of the facts.
_STYLES = (
    (
        "How much is shipping on a small order?",
        "What time does the pool close?",
        "Which button resets the router?",
    ),
    (
        "is delivery free if i spend 60?",
        "how old do kids have to be to swim alone?",
        "how do i reset my router",
    ),
    (
        "I only want a 10 euro cable. What would it cost to send?",
        "My son is 9. Can he go swimming by himself?",
        "My internet is stuck and I want to start afresh. What do I do?",
    ),
    (
        "Do you charge for postage?",
        "When does the pool open in the morning?",
        "For how long do I hold the button down?",
    ),
)


def write_questions(
    teacher: Teacher, text: ModelText, rows: Sequence[PromptRow], count: int, seed: int
) -> list[PromptRow]:
    """Asks for `count` questions. Half go evenly to the system prompts, and half by their number of rows."""
    rng, systems = random.Random(seed), Counter(row.system for row in rows if facts_in(row.system))
    asked, about = [], []
    for system, uses in systems.items():
        facts = facts_in(system)
        rng.shuffle(facts)
        for number in range(round(count * (1 / len(systems) + uses / systems.total()) / 2)):
            prompt = text.tokenizer.encode_chat(
                _asking(facts[number % len(facts)], rng.choice(_STYLES))
            )
            sampling = Sampling(
                max_new_tokens=QUESTION_TOKENS, temperature=0.9, top_k=40, seed=rng.getrandbits(32)
            )
            if len(prompt) + QUESTION_TOKENS <= text.limits.max_model_len:
                asked.append((prompt, sampling))
                about.append(system)
    written = []
    for system, answer in zip(about, teacher.write("Writing questions", asked), strict=True):
        tokens = answer.tokens.tolist()
        question = text.tokenizer.decode(tokens).strip()
        if question and tokens[-1] in text.limits.stop_token_ids:
            turns = Message(role="system", content=system), Message(role="user", content=question)
            written.append(PromptRow(turns))
    return written


def facts_in(system: str) -> list[str]:
    """Returns the lines that say something, or the sentences of a long line."""
    parts: list[str] = []
    for line in (line.strip("-*•# \t") for line in system.splitlines()):
        parts += (
            [line] if len(line) <= _MAX_FACT_CHARACTERS else re.split(r"(?<=[.!?。]) ?(?=\D)", line)
        )
    return [part[:_MAX_FACT_CHARACTERS] for part in parts if len(part) >= _MIN_FACT_CHARACTERS]


def _asking(fact: str, style: Sequence[str]) -> list[Message]:
    turns = [Message(role="system", content=_TASK)]
    for shown, message in zip(_FACTS, style, strict=True):
        turns += (
            Message(role="user", content=f"Fact: {shown}"),
            Message(role="assistant", content=message),
        )
    return [*turns, Message(role="user", content=f"Fact: {fact}")]
