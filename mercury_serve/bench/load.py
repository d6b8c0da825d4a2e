"""Sends requests at a fixed concurrency or on a schedule, and times each."""

import asyncio
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from mercury_serve.bench.client import Client, ServerError
from mercury_serve.bench.traces import Arrival
from mercury_serve.protocol.objectives import Objectives, time_per_token
from mercury_serve.text.datasets import PromptRow

# Token ids for made-up prompts. In the vocabularies that we know, none is a special token. Nor is any a digit
# or a backtick, after which the answer would be taken for a number or code, and held at `high`.
_PLAIN_IDS = range(100, 127)


@dataclass
class RequestTiming:
    """The result of one request. Times are in seconds from when it was due to be sent."""

    first_token: float | None = None  # TTFT.
    whole: float = 0.0  # End-to-end latency.
    text: str = ""
    tokens: int | None = None
    steps: int | None = None
    steps_by_quality: dict[str, int] | None = None
    error: ServerError | None = None
    tokens_by_quality: dict[str, int] | None = None
    gaps: list[float] = field(default_factory=list)
    """The seconds between successive pieces of text, which is the inter-token latency."""

    @property
    def taken(self) -> Objectives:
        """A server that reports no usage is taken to send one token in each piece."""
        first = self.whole if self.first_token is None else self.first_token
        tpot = time_per_token(first, self.whole, self.tokens or len(self.gaps) + 1)
        return Objectives(self.whole, first, tpot)


class BenchRequest(NamedTuple):
    """One request to send: its prompt, the other fields of its body, and its objectives."""

    row: PromptRow
    fields: dict[str, Any]
    objectives: Objectives | None = None


class Burst(NamedTuple):
    """Multiplies the arrival rate by `factor` for `seconds`, from `start` seconds into the run."""

    factor: float = 1.0
    start: float = 0.0
    seconds: float = 0.0


Send = Callable[[BenchRequest, float], Awaitable[RequestTiming]]


async def timed_request(client: Client, call: BenchRequest, due: float) -> RequestTiming:
    timing, last = RequestTiming(), 0.0
    try:
        async for chunk in client.stream(*call):
            if chunk.text:
                before, last = last, time.perf_counter() - due
                if timing.first_token is None:
                    timing.first_token = last
                else:
                    timing.gaps.append(last - before)
            timing.text += chunk.text
            timing.tokens = chunk.completion_tokens or timing.tokens
            timing.steps = chunk.steps or timing.steps
            timing.steps_by_quality = chunk.steps_by_quality or timing.steps_by_quality
            timing.tokens_by_quality = chunk.tokens_by_quality or timing.tokens_by_quality
    except ServerError as error:
        timing.error = error
    timing.whole = time.perf_counter() - due
    return timing


async def at_concurrency(
    send: Send, calls: Sequence[BenchRequest], clients: int
) -> list[RequestTiming]:
    """Runs a closed loop: each client sends its next request when its previous one ends."""
    pending = iter(calls)

    async def one_client() -> list[RequestTiming]:
        return [await send(call, time.perf_counter()) for call in pending]

    by_client = await asyncio.gather(*(one_client() for _ in range(clients)))
    return [timing for timings in by_client for timing in timings]


def arrival_times(count: int, rate: float, seed: int, burst: Burst | None = None) -> list[float]:
    """Returns Poisson arrivals, in seconds from the first. A burst compresses the gaps between them."""
    rng, (factor, start, seconds) = random.Random(seed), burst or Burst()
    steady = accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0)
    return [t - min(max(0.0, t - start), factor * seconds) * (1 - 1 / factor) for t in steady]


async def on_schedule(
    send: Send, calls: Sequence[BenchRequest], offsets: Sequence[float]
) -> list[RequestTiming]:
    """Runs an open loop: requests are sent on time however slow the server is, so queueing shows as latency."""
    start, tasks = time.perf_counter(), []
    for call, offset in zip(calls, offsets, strict=True):
        await asyncio.sleep(start + offset - time.perf_counter())
        tasks.append(asyncio.ensure_future(send(call, start + offset)))
    return list(await asyncio.gather(*tasks))


def replayed(
    arrivals: Sequence[Arrival], context: int | None, seed: int
) -> Iterator[dict[str, Any]]:
    """Yields body fields with each arrival's lengths, cut to fit `context`. Prompts share no prefix."""
    rng, room = random.Random(seed), context or sys.maxsize
    for _, prompt, answer in arrivals:
        answer = min(answer, room - min(prompt, room // 2))
        ids = rng.choices(_PLAIN_IDS, k=min(prompt, room - answer))
        yield {"prompt": ids, "max_tokens": answer, "ignore_eos": True}
