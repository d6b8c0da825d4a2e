"""Makes the prompts of one stage of mercury-diffusion's training.

Only the system prompt of support.jsonl is read. The rows of train-prompts.jsonl are
`{"source": "banking77" | "gsm8k-train" | "self-instruct", "messages": [...]}`. Each stage takes the next ones,
and starts again from the first when they run out.
"""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mercury_serve.text.datasets import read_rows, starter_prompts

QUESTIONS_FOR_EACH_BANK = 7
KEPT_BACK = 64
"""This many of each source's rows are in no stage, so that they can calibrate the model."""


class Mixture(NamedTuple):
    """How many prompts or policies of each kind a stage has."""

    support: int
    other_banks: int
    other_businesses: int
    general: int
    sums: int
    answers_itself: bool = False
    """The model of the stage before is the teacher. Such a stage uses up no questions."""

    @property
    def banking(self) -> int:
        return self.support + self.other_banks * QUESTIONS_FOR_EACH_BANK


def filled(template: str, rng: random.Random) -> str:
    def choose(slot: re.Match[str]) -> str:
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


def chats(stages: Sequence[Mixture], data: Path) -> Iterator[tuple[str, str]]:
    """Yields each system prompt, which may be empty, and each question of the last of these stages."""
    phrases = yaml.safe_load(Path(__file__).with_name("policies.yaml").read_bytes())
    texts, (*earlier, stage) = shuffled_questions(data), stages

    def take(source: str, count: Callable[[Mixture], int]) -> Iterator[str]:
        first = sum(count(each) for each in earlier if not each.answers_itself)
        return islice(cycle(texts[source][:-KEPT_BACK]), first, first + count(stage))

    rng, (bank, *others) = random.Random(len(stages)), phrases["businesses"]
    banking = take("banking77", lambda each: each.banking)
    system = read_rows(data / "support.jsonl")[0].system
    yield from ((system, question) for question in islice(banking, stage.support))
    for _ in range(stage.other_banks):
        system = policy(phrases, bank, rng)
        yield from ((system, question) for question in islice(banking, QUESTIONS_FOR_EACH_BANK))
    for business in islice(cycle(others), stage.other_businesses):
        yield policy(phrases, business, rng), rng.choice(phrases["greetings"])
    yield from (("", text) for text in take("general", lambda each: each.general))
    yield from (("", text) for text in take("gsm8k-train", lambda each: each.sums))


def kept_back(data: Path) -> Iterator[tuple[str, str]]:
    system = read_rows(data / "support.jsonl")[0].system
    return ((system, question) for question in shuffled_questions(data)["banking77"][-KEPT_BACK:])
