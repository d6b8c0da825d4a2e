"""Makes the prompts of one stage of mercury-diffusion's training.

Of the test sets, only the system prompt of support.jsonl is trained on. The rows of train-prompts.jsonl are
`{"source": "banking77" | "gsm8k-train" | "self-instruct", "messages": [...]}`. Each stage takes the next ones,
and starts again from the first when they run out.
"""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mercury_serve.distil.lessons import unlike
from mercury_serve.text.datasets import PromptRow, read_rows, starter_prompts

TEST_SETS = ("policy-facts", "support", "mixed", "gsm8k")
QUESTIONS_FOR_EACH_BANK, MESSAGES_FOR_EACH_INSTRUCTION = 7, 8
KEPT_BACK = 64
"""This many of each source's rows are in no stage, so that they can calibrate the model."""


class Mixture(NamedTuple):
    """How many prompts or policies of each kind a stage has."""

    support: int
    other_banks: int
    other_businesses: int
    general: int
    sums: int
    reworded: int = 0
    """More `support` questions, which are earlier ones with other words around them."""
    instructions: int = 0
    tasks: int = 0
    answers_itself: bool = False
    """The model of the stage before is the teacher. Such a stage uses up no questions."""

    @property
    def banking(self) -> int:
        return self.support + self.other_banks * QUESTIONS_FOR_EACH_BANK


def filled(template: str, rng: random.Random, lists: Mapping[str, Sequence[str]] = {}) -> str:
    def choose(slot: re.Match[str]) -> str:
        if slot[1] in lists:
            return filled(rng.choice(lists[slot[1]]), rng, lists)
        if bounds := re.fullmatch(r"(\d+)-(\d+)", slot[1]):
            return str(rng.randint(*map(int, bounds.groups())))
        return rng.choice(slot[1].split("|"))

    return re.sub(r"\{([^}]*)\}", choose, template)


def policy(phrases: dict[str, Any], business: str, rng: random.Random) -> str:
    rules = phrases["businesses"][business]
    opening = rng.choice(phrases["openings"]).format(business=rng.choice(business.split("|")))
    lead = " ".join([opening, rng.choice(phrases["styles"]), rng.choice(phrases["fallbacks"])])
    chosen = rng.sample(rules, rng.randint(4, min(8, len(rules))))
    lines = [f"- {filled(rule, rng)}" for rule in chosen]
    return "\n".join([lead.strip(), "", rng.choice(phrases["headings"]), *lines])


def shuffled_questions(data: Path) -> dict[str, list[str]]:
    texts = defaultdict(list)
    for row in read_rows(data / "train-prompts.jsonl"):
        texts[row.fields["source"]].append(row.question)
    texts["general"] = texts.pop("self-instruct") + starter_prompts()
    return {source: random.Random(source).sample(own, len(own)) for source, own in texts.items()}


def quotable(texts: Mapping[str, list[str]], data: Path) -> dict[str, list[str]]:
    """`--exclude` would not find the like of a test question once other words surround it."""
    tests = [row for name in TEST_SETS for row in read_rows(data / f"{name}.jsonl")]
    quotes = {}
    for slot, source in ("message", "banking77"), ("problem", "gsm8k-train"):
        rows = [PromptRow.asking(text) for text in texts[source][:-KEPT_BACK]]
        quotes[slot] = [row.question for row in unlike(rows, tests)]
    return quotes


def from_templates(
    stage: Mixture, support: str, quotes: dict[str, list[str]], rng: random.Random
) -> Iterator[tuple[str, str]]:
    """Without other tasks, the model answers every message as a support bot would, and gets worse at code."""
    phrases = yaml.safe_load(Path(__file__).with_name("tasks.yaml").read_bytes())
    lists, messages = phrases["lists"] | quotes, quotes["message"]
    for template in islice(cycle(phrases["rewordings"]), stage.reworded):
        yield support, filled(template, rng, lists)
    for template in islice(cycle(phrases["instructions"]), stage.instructions):
        system = filled(template, rng, lists)
        yield from ((system, each) for each in rng.sample(messages, MESSAGES_FOR_EACH_INSTRUCTION))
    for template in islice(cycle(phrases["questions"]), stage.tasks):
        yield "", filled(template, rng, lists)


def chats(stages: Sequence[Mixture], data: Path) -> Iterator[tuple[str, str]]:
    """Yields each system prompt, which may be empty, and each question of the last of these stages."""
    phrases = yaml.safe_load(Path(__file__).with_name("policies.yaml").read_bytes())
    texts, (*earlier, stage) = shuffled_questions(data), stages

    def take(source: str, count: Callable[[Mixture], int]) -> Iterator[str]:
        first = sum(count(each) for each in earlier if not each.answers_itself)
        return islice(cycle(texts[source][:-KEPT_BACK]), first, first + count(stage))

    rng, (bank, *others) = random.Random(len(stages)), phrases["businesses"]
    banking = take("banking77", lambda each: each.banking)
    support = read_rows(data / "support.jsonl")[0].system
    yield from ((support, question) for question in islice(banking, stage.support))
    for _ in range(stage.other_banks):
        system = policy(phrases, bank, rng)
        yield from ((system, question) for question in islice(banking, QUESTIONS_FOR_EACH_BANK))
    for business in islice(cycle(others), stage.other_businesses):
        yield policy(phrases, business, rng), rng.choice(phrases["greetings"])
    yield from (("", text) for text in take("general", lambda each: each.general))
    yield from (("", text) for text in take("gsm8k-train", lambda each: each.sums))
    yield from from_templates(stage, support, quotable(texts, data), rng)


def kept_back(data: Path) -> Iterator[tuple[str, str]]:
    system = read_rows(data / "support.jsonl")[0].system
    return ((system, question) for question in shuffled_questions(data)["banking77"][-KEPT_BACK:])
