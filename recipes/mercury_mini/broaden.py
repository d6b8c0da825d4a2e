"""Writes broader prompts for mercury-mini's second training, all model-written. See docs/benchmarks/convert.md.

    python recipes/mercury_mini/broaden.py > broad.jsonl

Sampled from the start of a user's turn, the base model asks what its own training taught it to expect.
It also writes passages, to be summarised, rewritten and asked about.
"""

import json
import random
from pathlib import Path

import torch
import yaml

from mercury_engines import Engine, Sampling
from mercury_serve.config import Settings
from mercury_serve.text.datasets import PromptRow
from mercury_serve.text.model_text import ModelText

QUESTIONS, PASSAGES = 1100, 120


def main() -> None:
    torch.set_num_threads(1)
    rng, tokenizer = random.Random(1), ModelText.load(Settings()).tokenizer
    phrases = yaml.safe_load(Path(__file__).with_name("phrases.yaml").read_text(encoding="utf-8"))
    engine = Engine.load("mercury-mini", method="autoregressive")

    def continued(prefix: list[int], openings: list[str], count: int, most: int) -> list[str]:
        starts = [tokenizer.encode_text(rng.choice(openings)) for _ in range(count)]
        settings = [
            Sampling(max_new_tokens=most, temperature=0.9, top_k=60, seed=seed)
            for seed in range(count)
        ]
        results = engine.generate([prefix + start for start in starts], settings)
        pairs = zip(starts, results, strict=True)
        return [tokenizer.decode(start + result.token_ids).strip() for start, result in pairs]

    chat = PromptRow.asking("~").token_ids(tokenizer)
    users_turn = chat[: chat.index(tokenizer.encode_text("~")[0])]
    texts = [
        whole_sentences(text) for text in continued(users_turn, phrases["openings"], QUESTIONS, 36)
    ]
    for passage in map(whole_sentences, continued([], phrases["leads"], PASSAGES, 160)):
        texts += (
            task.format(text=passage) for task in rng.sample(phrases["readings"], 3) if passage
        )
    texts = list(dict.fromkeys(filter(None, texts)))
    rng.shuffle(texts)
    for text in texts:
        print(json.dumps({"messages": [{"role": "user", "content": text}]}))


def whole_sentences(text: str) -> str:
    return text[: max(map(text.rfind, ".?!")) + 1]


if __name__ == "__main__":
    main()
