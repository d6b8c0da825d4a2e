"""Writes the prompts that mercury-mini's denoiser is trained on. See docs/benchmarks/convert.md.

    python recipes/mercury_mini/prompts.py train-prompts.jsonl > prompts.jsonl

The input's rows are `{"source": "banking77" | "gsm8k-train" | "self-instruct", "messages": [...]}`.
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from mercury_serve.text.datasets import starter_prompts

Chat = list[dict[str, str]]
RUN = 32  # Rows in a run share their system prompt, which is then computed only once.


def user(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def system_prompt(phrases: dict[str, Any], rng: random.Random) -> Chat:
    rules = [
        "- " + rule.format(n=rng.randint(2, 9), m=rng.choice([15, 20, 30, 45, 60]))
        for rule in rng.sample(phrases["rules"], rng.randint(3, 12))
    ]
    opening = f"{rng.choice(phrases['roles'])} {rng.choice(phrases['styles'])}"
    return [
        {
            "role": "system",
            "content": "\n".join([opening, "", rng.choice(phrases["headings"]), *rules]),
        }
    ]


def runs_of(chats: list[Chat]) -> list[list[Chat]]:
    return [chats[start : start + RUN] for start in range(0, len(chats), RUN)]


def main(public: Path) -> None:
    rng = random.Random(0)
    phrases = yaml.safe_load(Path(__file__).with_name("phrases.yaml").read_text(encoding="utf-8"))
    texts = defaultdict(list)
    for row in map(json.loads, public.read_text(encoding="utf-8").splitlines()):
        texts[row["source"]].append(row["messages"][0]["content"])

    general = texts["self-instruct"] + texts["gsm8k-train"][:600] + texts["banking77"][3600:3800]
    general += starter_prompts()
    passages = [
        text
        for text in texts["self-instruct"] + texts["gsm8k-train"][600:1000]
        if 300 < len(text) < 1500
    ]
    general += [rng.choice(phrases["rewrites"]).format(text=text) for text in passages]
    rng.shuffle(general)

    runs = runs_of([user(text) for text in general])
    for run in runs_of([user(text) for text in texts["banking77"][:3600]]):
        system = system_prompt(phrases, rng)
        runs.append([system + chat for chat in run])
    rng.shuffle(runs)
    for run in runs:
        for chat in run:
            print(json.dumps({"messages": chat}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
