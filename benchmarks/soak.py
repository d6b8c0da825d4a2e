"""mercury-mini on Ray Serve at twice its capacity, with callers that leave.

python -m benchmarks.soak support.jsonl mixed.jsonl --minutes 20

It prints the outcomes and memory every minute. At the end, no KV cache page should still be in use.
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from mercury_serve.bench.load import arrival_times
from mercury_serve.text.datasets import read_rows
from tests.support.servers import Endpoint, eventually, loopback_only, mercury_serve

LIMITS = {"MERCURY_MAX_SEQUENCES": "16", "MERCURY_MAX_QUEUE": "16"}
MOST_CHARACTERS = 1500


async def send(session: aiohttp.ClientSession, body: dict[str, Any], patience: float | None) -> str:
    try:
        async with (
            asyncio.timeout(patience),
            session.post("/v1/chat/completions", json=body) as response,
        ):
            text = await response.text()
    except TimeoutError:
        return "left"
    except aiohttp.ClientError:
        return "cut"
    return "error event" if 'data: {"error"' in text else str(response.status)


def megabytes(process: psutil.Process) -> dict[str, int]:
    """Proportional set sizes, so that what the processes share counts once."""
    sizes: Counter[str] = Counter()
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            title = "".join(each.cmdline()[:1])
            part = next((p for p in ("Gateway", "Replica") if f":{p}" in title), "the rest")
            sizes[part] += each.memory_full_info().pss
    return {part: size // 10**6 for part, size in sorted(sizes.items())}


async def soak(server: Endpoint, process: psutil.Process, chats: list[Any], minutes: int) -> None:
    rng, outcomes = random.Random(0), Counter[str]()

    def body() -> dict[str, Any]:
        fields = {"stream": rng.random() < 0.75, "max_tokens": 48, "temperature": 0.7}
        return {"model": "tiny", "messages": rng.choice(chats), **fields}

    async with aiohttp.ClientSession(
        server.url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:

        async def one_of_16() -> None:
            for _ in range(5):
                assert await send(session, body(), None) == "200"

        async def call() -> None:
            """A quarter have a deadline, and a quarter leave within 20 seconds."""
            deadline = {"deadline_ms": rng.uniform(2000, 30000)} if rng.random() < 0.25 else {}
            patience = rng.uniform(0, 20) if rng.random() < 0.25 else None
            outcome = await send(session, body() | deadline, patience)
            outcomes[outcome] += 1

        async def report() -> None:
            for minute in range(1, minutes + 1):
                await asyncio.sleep(started + 60 * minute - time.monotonic())
                print(
                    minute, await asyncio.to_thread(megabytes, process), dict(outcomes), flush=True
                )

        started = time.monotonic()
        await asyncio.gather(*(one_of_16() for _ in range(16)))
        capacity = 80 / (time.monotonic() - started)
        print(f"capacity {capacity:.2f} requests a second", flush=True)
        started = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(report())
            for offset in arrival_times(round(120 * capacity * minutes), 2 * capacity, 0):
                await asyncio.sleep(started + offset - time.monotonic())
                tasks.create_task(call())
    print("in all", dict(outcomes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--minutes", type=int, default=20)
    given = parser.parse_args()
    chats = [
        [message.model_dump(exclude_unset=True) for message in row.messages]
        for path in given.data
        for row in read_rows(path)
    ]
    chats = [chat for chat in chats if len(str(chat)) <= MOST_CHARACTERS]
    with loopback_only(), mercury_serve("mercury-mini", **LIMITS) as (server, process):
        asyncio.run(soak(server, process, chats, given.minutes))
        with suppress(AssertionError):
            eventually(server.is_idle)
        for name in ("kv_pages_used", "requests_in_flight", "failovers_total", "preemptions_total"):
            print(name, server.metric(f"mercury_{name}"))


if __name__ == "__main__":
    main()
