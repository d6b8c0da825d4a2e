"""Sends requests at a fixed concurrency or on a schedule, and times each."""

import asyncio
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from mercury_serve.bench.client import Client, ServerError
from mercury_serve.bench.traces import Arrival
from mercury_serve.text.datasets import PromptRow

# In the vocabularies that we know, none is a control token. Nor is one a digit or a backtick, after
# which an answer would be taken for a number or code, and held at `high`.
_PLAIN_IDS = range(100, 127)


@dataclass
class RequestTiming:
    """Times are seconds from when the request was due."""

    first_token: float | None = None
    whole: float = 0.0
    text: str = ""
    tokens: int | None = None
    steps: int | None = None
    steps_by_quality: dict[str, int] | None = None
    error: ServerError | None = None


class Call(NamedTuple):
    row: PromptRow
    fields: dict[str, Any]
    deadline_ms: float | None = None


class Burst(NamedTuple):
    factor: float = 1.0
    start: float = 0.0
    seconds: float = 0.0


Send = Callable[[Call, float], Awaitable[RequestTiming]]


async def timed_request(client: Client, call: Call, due: float) -> RequestTiming:
    sample = RequestTiming()
    try:
        async for chunk in client.stream(*call):
            if chunk.text and sample.first_token is None:
                sample.first_token = time.perf_counter() - due
            sample.text += chunk.text
            sample.tokens = chunk.completion_tokens or sample.tokens
            sample.steps = chunk.steps or sample.steps
            sample.steps_by_quality = chunk.steps_by_quality or sample.steps_by_quality
    except ServerError as error:
        sample.error = error
    sample.whole = time.perf_counter() - due
    return sample


async def at_concurrency(send: Send, calls: Sequence[Call], clients: int) -> list[RequestTiming]:
    """Each client sends its next request when its last one ends."""
    pending = iter(calls)

    async def one_client() -> list[RequestTiming]:
        return [await send(call, time.perf_counter()) for call in pending]

    return [
        s
        for samples in await asyncio.gather(*(one_client() for _ in range(clients)))
        for s in samples
    ]


def arrival_times(count: int, rate: float, seed: int, burst: Burst | None = None) -> list[float]:
    """A Poisson process, in seconds from the first arrival. In a burst its clock runs faster."""
    rng, (factor, start, seconds) = random.Random(seed), burst or Burst()
    steady = accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0)
    return [t - min(max(0.0, t - start), factor * seconds) * (1 - 1 / factor) for t in steady]


async def on_schedule(
    send: Send, calls: Sequence[Call], offsets: Sequence[float]
) -> list[RequestTiming]:
    """Requests arrive on time however slow the server is, so its backlog shows in the latency."""
    start, tasks = time.perf_counter(), []
    for call, offset in zip(calls, offsets, strict=True):
        await asyncio.sleep(start + offset - time.perf_counter())
        tasks.append(asyncio.ensure_future(send(call, start + offset)))
    return list(await asyncio.gather(*tasks))


def replayed(
    arrivals: Sequence[Arrival], context: int | None, seed: int
) -> Iterator[dict[str, Any]]:
    """The fields that give each request its lengths, cut to fit `context`. No two prompts share a prefix."""
    rng, room = random.Random(seed), context or sys.maxsize
    for _, prompt, answer in arrivals:
        answer = min(answer, room - min(prompt, room // 2))
        ids = rng.choices(_PLAIN_IDS, k=min(prompt, room - answer))
        yield {"prompt": ids, "max_tokens": answer, "ignore_eos": True}
