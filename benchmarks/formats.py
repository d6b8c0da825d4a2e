"""Measures formats, tools and code checks on mercury-mini, for docs/benchmarks/formats.md.

python -m benchmarks.formats {valid,cost} support.jsonl
python -m benchmarks.formats code humaneval.jsonl
"""

import argparse
import ast
import asyncio
import json
import re
import statistics
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import jsonschema

from mercury_serve.config import Settings
from mercury_serve.gateway.apis.chat import ChatHandler
from mercury_serve.gateway.apis.completions import FimHandler
from mercury_serve.gateway.core.handler import Handler
from mercury_serve.gateway.core.models import ServedModel
from mercury_serve.replica.loading import load_engine, start_async_engine
from mercury_serve.text.code.syntax import parse
from mercury_serve.text.model_text import ModelText

Json = dict[str, Any]


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT = {"type": "string"}
SCHEMAS = [
    record(
        topic={"enum": ["card", "transfer", "account"]},
        urgency={"type": "integer", "minimum": 1, "maximum": 5},
    ),
    record(résumé=TEXT, 緊急={"type": "boolean"}, größe={"type": "number"}),
    record(
        customer=record(name=TEXT, age={"type": "integer"}),
        tags={"type": "array", "items": TEXT, "maxItems": 4},
    ),
    record(ответ=TEXT, keywords={"type": "array", "items": TEXT}),
    record(
        date={"type": "string", "format": "date"},
        code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
    ),
]
EXAMPLES = [
    {"topic": "card", "urgency": 2},
    {"résumé": "A question about a card", "緊急": False, "größe": 1},
    {"customer": {"name": "unknown", "age": 30}, "tags": ["card", "question"]},
    {"ответ": "Please check the app.", "keywords": ["card", "app"]},
    {"date": "2024-05-17", "code": "CRD-1042"},
]
TOOLS = {
    "find_card": record(last_digits={"type": "integer"}, état={"enum": ["perdue", "volée"]}),
    "open_ticket": record(主题=TEXT, urgent={"type": "boolean"}),
}
HUMANEVAL_STOPS = ["\nclass ", "\ndef ", "\n#", "\nif ", "\nprint("]


class Benchmark:
    def __init__(self, path: Path, rows: int | None) -> None:
        self.rows = [json.loads(line) for line in path.read_text().splitlines()][:rows]
        settings = Settings()
        text = ModelText.load(settings)
        self.engine = start_async_engine(load_engine(settings, text), settings, text)
        self.model = ServedModel(settings, text, self.engine)

    async def ask(self, api: type[Handler[Any]], **fields: Any) -> tuple[Json, float]:
        started = time.perf_counter()
        handler = api.parse({"model": "mercury-mini", **fields})
        group = handler.group(self.model, None, time.time())
        async for change in group.run(self.model.client):
            group.reply.add(change)
        return group.reply.whole(), time.perf_counter() - started

    def question(self, number: int) -> list[Json]:
        return self.rows[number % len(self.rows)]["messages"][-1:]

    async def valid(self) -> Json:
        """100 requests with a schema and 100 with tools, judged by jsonschema."""
        tools = [
            {"type": "function", "function": {"name": n, "parameters": p}} for n, p in TOOLS.items()
        ]
        named = {"type": "function", "function": {"name": "open_ticket"}}

        async def one(number: int) -> tuple[str, int]:
            schema = SCHEMAS[number // 2 % len(SCHEMAS)]
            shape = (
                {"tools": tools, "tool_choice": named if number % 4 == 1 else "required"}
                if number % 2
                else {"structured_outputs": {"json": schema}}
            )
            reply, _ = await self.ask(
                ChatHandler,
                messages=self.question(number),
                temperature=0.9,
                seed=number,
                max_tokens=512,
                **shape,
            )
            (choice,), tokens = reply["choices"], reply["usage"]["completion_tokens"]
            message = choice["message"]
            calls = [call["function"] for call in message.get("tool_calls", ())]
            texts = [(c["arguments"], TOOLS[c["name"]]) for c in calls] or [
                (message["content"], schema)
            ]
            verdict = "valid" if all(conforms(*pair) for pair in texts) else "invalid"
            return f"{verdict}, {choice['finish_reason']}", tokens

        results = []
        for start in range(0, 200, 8):
            results += await asyncio.gather(*map(one, range(start, start + 8)))
        median = statistics.median(tokens for _, tokens in results)
        return {**Counter(outcome for outcome, _ in results), "median tokens": median}

    async def cost(self) -> Json:
        """Each answer under a schema, then as many tokens without one, both at a fixed width."""
        policy, report = self.engine.controller, {}
        decide = policy.decide
        for width, shows_example in product((0, 3), (True, False)):
            policy.decide = lambda views, width=width: [
                replace(decision, width=width, min_confidence=0.0) for decision in decide(views)
            ]
            totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
            for number in range(30):
                schema, example = SCHEMAS[number % len(SCHEMAS)], EXAMPLES[number % len(SCHEMAS)]
                turns = [
                    {
                        "role": "system",
                        "content": f"Answer in JSON with the keys {', '.join(example)}.",
                    }
                ]
                if shows_example:
                    shown = {
                        "role": "assistant",
                        "content": json.dumps(example, ensure_ascii=False),
                    }
                    turns += [*self.question(-1), shown]
                usual = {"messages": turns + self.question(number), "temperature": 0}
                # Warms the caches.
                await self.ask(ChatHandler, **usual, max_tokens=1, guided_regex=".")
                fields = {"guided_json": schema, "max_tokens": 64}
                for name in ("schema", "free"):
                    reply, seconds = await self.ask(ChatHandler, **usual, **fields)
                    tokens = reply["usage"]["completion_tokens"]
                    totals[name].update(
                        tokens=tokens, steps=reply["denoising"]["steps"], seconds=seconds
                    )
                    fields = {"max_tokens": tokens, "ignore_eos": True}
            schema, free = totals["schema"], totals["free"]
            report[f"{width} drafts, {'with' if shows_example else 'no'} example"] = {
                "tokens": free["tokens"],
                "tokens a second, schema / free": free["seconds"] / schema["seconds"],
                "steps a second, schema / free": free["seconds"]
                / schema["seconds"]
                * schema["steps"]
                / free["steps"],
            }
        return report

    async def code(self) -> Json:
        """Each problem as a completion and as a chat, without and with checks, judged by `ast.parse`."""
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for row in self.rows:
            question = f"Complete this Python function:\n```python\n{row['prompt']}```"
            ways = {
                "completion": (
                    FimHandler,
                    {"prompt": row["prompt"], "stop": HUMANEVAL_STOPS},
                ),
                "chat": (ChatHandler, {"messages": [{"role": "user", "content": question}]}),
            }
            for way, (kind, fields) in ways.items():
                await self.ask(kind, **fields, max_tokens=1)  # Neither pays for the prompt.
                for checks in ({}, {"code_language": "python"}):
                    reply, seconds = await self.ask(
                        kind, **fields, **checks, temperature=0, max_tokens=256
                    )
                    (choice,) = reply["choices"]
                    code = (
                        row["prompt"] + choice["text"]
                        if "text" in choice
                        else fenced(choice["message"]["content"])
                    )
                    is_cut = choice["finish_reason"] == "length"
                    is_broken = code is not None and not parses(code)
                    totals[f"{way}, {'checked' if checks else 'unchecked'}"].update(
                        {
                            "answers": 1,
                            "without code": code is None,
                            "syntax errors": is_broken,
                            "of those, cut by the limit": is_broken and is_cut,
                            "of those, passed by tree-sitter": is_broken
                            and not parse("python", code or "").has_error,
                            "cut by the limit": is_cut,
                            "reopened spans": choice.get("code_checks", {}).get("reopened", 0),
                            "tokens": reply["usage"]["completion_tokens"],
                            "steps": reply["denoising"]["steps"],
                            "seconds": seconds,
                        }
                    )
        return dict(totals)


def conforms(text: str, schema: Json) -> bool:
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def fenced(answer: str) -> str | None:
    block = re.search(r"(?s)```\w*\n(.*?)(```|\Z)", answer)
    return (
        block[1] if block else answer if answer.startswith(("def ", "from ", "import ")) else None
    )


def parses(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except SyntaxError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["valid", "cost", "code"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, help="only so many of the file's rows")
    options = parser.parse_args()
    benchmark = Benchmark(options.file, options.rows)
    print(json.dumps(asyncio.run(getattr(benchmark, options.part)()), indent=2))


if __name__ == "__main__":
    main()
