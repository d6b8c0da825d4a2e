"""Writes the prompts of one stage of mercury-diffusion's training. See docs/benchmarks/diffusion.md.

    python recipes/mercury_diffusion/prompts.py STAGE support.jsonl train-prompts.jsonl > prompts.jsonl

Only the system prompt of support.jsonl is read. The rows of train-prompts.jsonl are
`{"source": "banking77" | "gsm8k-train" | "self-instruct", "messages": [...]}`, and each stage takes new ones.
"""

import json
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import yaml

from mercury_serve.text.datasets import read_rows, starter_prompts

BANK_QUESTIONS = 350
OTHER_BANKS, QUESTIONS_FOR_EACH = 20, 7
OTHER_BUSINESSES = 70
GENERAL, SUMS = 220, 40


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


def chats(stage: int, support: Path, public: Path) -> Iterator[tuple[str, str]]:
    """Yields each row's system prompt, which may be empty, and its question."""
    phrases = yaml.safe_load(Path(__file__).with_name("policies.yaml").read_bytes())
    texts = defaultdict(list)
    for row in read_rows(public):
        texts[row.fields["source"]].append(row.question)
    texts["general"] = texts["self-instruct"] + starter_prompts()

    def take(source: str, count: int) -> list[str]:
        shuffled = random.Random(source).sample(texts[source], len(texts[source]))
        return list(islice(cycle(shuffled), (stage - 1) * count, stage * count))

    rng, (bank, *others) = random.Random(stage), phrases["businesses"]
    banking = iter(take("banking77", BANK_QUESTIONS + OTHER_BANKS * QUESTIONS_FOR_EACH))
    system = read_rows(support)[0].system
    yield from ((system, question) for question in islice(banking, BANK_QUESTIONS))
    for _ in range(OTHER_BANKS):
        system = policy(phrases, bank, rng)
        yield from ((system, question) for question in islice(banking, QUESTIONS_FOR_EACH))
    for business in islice(cycle(others), OTHER_BUSINESSES):
        yield policy(phrases, business, rng), rng.choice(phrases["greetings"])
    yield from (("", text) for text in take("general", GENERAL) + take("gsm8k-train", SUMS))


def main(stage: int, support: Path, public: Path) -> None:
    for system, question in chats(stage, support, public):
        turns = [{"role": "system", "content": system}] if system else []
        print(json.dumps({"messages": [*turns, {"role": "user", "content": question}]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]))
