"""Sorts support questions into 8 intents with `/v1/decisions` and with `guided_choice`, in turns.

python -m benchmarks.decisions support.jsonl mercury-small --lite
"""

import json
import statistics
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import httpx

from benchmarks.servers import serving

_QUESTION = "What is the bank's customer asking about?"


def main() -> None:
    rows = list(map(json.loads, Path(sys.argv[1]).read_text().splitlines()))
    intents = sorted(name for name, _ in Counter(row["category"] for row in rows).most_common(8))
    listed = "\n".join(f"- {intent}" for intent in intents)
    system = {
        "role": "system",
        "content": f"{_QUESTION}\n\nAnswer with exactly one of these:\n{listed}",
    }
    question = {
        "type": "choice",
        "instructions": _QUESTION,
        "choices": [{"value": i} for i in intents],
    }
    right, seconds = Counter[str](), defaultdict(list)
    with serving(*sys.argv[2:]) as server, httpx.Client(base_url=server.url, timeout=600) as client:
        model = client.get("/v1/models").json()["data"][0]["id"]

        def post(route: str, **fields: object) -> httpx.Response:
            # Each route has a cache of its own, so that neither finds the other's input there.
            body = {"model": model, "cache_salt": route, **fields}
            return client.post(route, json=body).raise_for_status()

        def decisions(turn: dict[str, str]) -> str:
            return str(
                post("/v1/decisions", input=[turn], questions=[question]).json()["answers"][0][
                    "choice"
                ]
            )

        def guided_choice(turn: dict[str, str]) -> str:
            reply = post(
                "/v1/chat/completions",
                messages=[system, turn],
                guided_choice=intents,
                temperature=0,
            )
            return str(reply.json()["choices"][0]["message"]["content"])

        for way in (decisions, guided_choice):
            way({"role": "user", "content": "Hello"})
        for row in (row for row in rows if row["category"] in intents):
            for way in (decisions, guided_choice):
                started = time.perf_counter()
                right[way.__name__] += way(row["messages"][-1]) == row["category"]
                seconds[way.__name__].append(time.perf_counter() - started)
    for name, times in seconds.items():
        print(
            f"{name}: {right[name]} of {len(times)} right, {statistics.median(times):.3f} s at the median"
        )


if __name__ == "__main__":
    main()
