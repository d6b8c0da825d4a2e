"""Sends requests at a fixed concurrency or at an arrival rate, and times each."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mercury_serve.bench.client import Client, ServerError
from mercury_serve.text.datasets import Row


@dataclass
class Sample:
    """Times are seconds from when the request was due."""

    first_token: float | None = None
    whole: float = 0.0
    text: str = ""
    tokens: int | None = None
    steps: int | None = None
    error: ServerError | None = None


Send = Callable[[Row, float], Awaitable[Sample]]


async def timed_request(client: Client, fields: dict[str, Any], row: Row, due: float) -> Sample:
    sample = Sample()
    try:
        async for chunk in client.stream(row, fields):
            if chunk.text and sample.first_token is None:
                sample.first_token = time.perf_counter() - due
            sample.text += chunk.text
            sample.tokens = chunk.completion_tokens or sample.tokens
            sample.steps = chunk.steps or sample.steps
    except ServerError as error:
        sample.error = error
    sample.whole = time.perf_counter() - due
    return sample


async def at_concurrency(send: Send, rows: Sequence[Row], clients: int) -> list[Sample]:
    """Each client sends its next request when its last one ends."""
    pending = iter(rows)

    async def one_client() -> list[Sample]:
        return [await send(row, time.perf_counter()) for row in pending]

    return [
        s
        for samples in await asyncio.gather(*(one_client() for _ in range(clients)))
        for s in samples
    ]


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """A Poisson process, in seconds from the first arrival."""
    rng, times = random.Random(seed), [0.0]
    while len(times) < count:
        times.append(times[-1] + rng.expovariate(rate))
    return times


async def at_rate(send: Send, rows: Sequence[Row], rate: float, seed: int) -> list[Sample]:
    """Requests arrive on schedule however slow the server is, so its backlog shows in the latency."""
    start, tasks = time.perf_counter(), []
    for row, offset in zip(rows, arrival_times(len(rows), rate, seed), strict=True):
        await asyncio.sleep(start + offset - time.perf_counter())
        tasks.append(asyncio.ensure_future(send(row, start + offset)))
    return list(await asyncio.gather(*tasks))
