"""Answers the rows of a batch job, for both `mercury batch` and `/v1/batches`."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from typing import NamedTuple, TypeVar

from mercury_engines import RequestError
from mercury_serve.batch.rows import Outcome, RowRequest
from mercury_serve.gateway.models import ServedModel
from mercury_serve.gateway.rate_limiter import Account
from mercury_serve.gateway.request_group import RequestGroup, build_request_group
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError, internal_error
from mercury_serve.protocol.replica import ReplicaRequest
from mercury_serve.protocol.requests import ROUTES, GenerationRequest

logger = logging.getLogger(__name__)

_ABOUT_STREAMS = ("stream", "stream_options", "diffusing")
_PLANNING = ThreadPoolExecutor(
    2, "batch-rows"
)  # Their own, so that no live request waits for rows.
_TRIES = 3
_FIRST_PAUSE_SECONDS, _OUTAGE_PAUSE_SECONDS = 0.5, 10.0
_FLUSH_SECONDS = 0.25

R = TypeVar("R")
T = TypeVar("T")


class Allowance(NamedTuple):
    """A tenant's rates, for which its rows wait in turn."""

    account: Account
    turn: asyncio.Lock

    async def wait_for(self, tokens: int) -> None:
        async with self.turn:
            while refusal := await self.account.open(tokens):
                # Not longer, since other rows give back what they did not use.
                await asyncio.sleep(min(refusal.retry_seconds, 1.0))


async def run_rows(
    rows: AsyncIterator[R],
    answer_row: Callable[[R], Awaitable[T]],
    limit: Callable[[], int],
    flush: Callable[[list[T]], Awaitable[None]],
) -> None:
    """Keeps `limit()` rows in flight until they run out, or until the limit is 0.

    `flush` gets the finished rows four times a second, even if there are none, and once at any end.
    """
    running: set[asyncio.Future[T]] = set()
    finished: list[T] = []
    flushed = time.monotonic()
    try:
        while width := limit():
            while len(running) < width and (row := await anext(rows, None)) is not None:
                running.add(asyncio.ensure_future(answer_row(row)))
            if not running:
                break
            done, running = await asyncio.wait(
                running, timeout=_FLUSH_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            for task in sorted(done, key=lambda task: task.exception() is not None):
                finished.append(task.result())
            if time.monotonic() - flushed >= _FLUSH_SECONDS:
                await flush(finished)
                finished, flushed = [], time.monotonic()
    finally:
        for task in running:
            task.cancel()
        await flush(finished)


def parsed(request: RowRequest) -> GenerationRequest:
    """A row is answered whole, so what it says of streams does not matter."""
    body = {name: value for name, value in request.body.items() if name not in _ABOUT_STREAMS}
    return ROUTES[request.url].parse(body)


async def answer(
    choose: Callable[[], tuple[GenerationRequest, ServedModel]],
    key: Key | None = None,
    adjust: Callable[[ReplicaRequest], ReplicaRequest] = lambda job: job,
    allowance: Allowance | None = None,
    outages: int = 1,
) -> Outcome:
    """`adjust` is given each of the row's jobs. A full queue is waited for.

    A server error is tried three times. A 503 gets `outages` such rounds, while replicas come back.
    """

    def lay_out() -> tuple[RequestGroup, ServedModel]:
        request, model = choose()
        group = build_request_group(request, model, key, time.time())
        # A default deadline is for callers who wait.
        requests = (
            group.requests
            if request.deadline_ms
            else [replace(j, deadline_seconds=None) for j in group.requests]
        )
        return replace(group, requests=requests), model

    for tries in count(1):
        try:
            return await _once(
                *await asyncio.get_running_loop().run_in_executor(_PLANNING, lay_out),
                adjust,
                allowance,
            )
        except RequestError as error:
            return Outcome.of(ApiError.of(error))
        except ApiError as error:
            outcome = Outcome.of(error)
        except Exception as error:  # As from a filter's hook. Its message may quote the row.
            logger.error("A row failed with %s", type(error).__name__)
            return Outcome.of(internal_error())
        rounds, in_round = divmod(tries, _TRIES)
        is_over = not in_round and (outcome.status != 503 or rounds == outages)
        if is_over or not outcome.may_be_retried:
            break
        await asyncio.sleep(
            _FIRST_PAUSE_SECONDS * 2**in_round if in_round else _OUTAGE_PAUSE_SECONDS
        )
    return outcome


async def _once(
    group: RequestGroup,
    model: ServedModel,
    adjust: Callable[[ReplicaRequest], ReplicaRequest],
    allowance: Allowance | None,
) -> Outcome:
    group = replace(group, requests=list(map(adjust, group.requests)))
    changes = group.run(model.client, waits_for_room=True)
    if allowance:
        await allowance.wait_for(group.stated_tokens)
        changes = allowance.account.following(changes, group.reply)
    started, deadline = time.monotonic(), group.requests[0].deadline_seconds
    try:
        async for change in changes:
            group.reply.add(change)
    finally:
        if allowance:
            await allowance.account.settle(
                group.reply.usage()["total_tokens"] * bool(group.reply.choices)
            )
    if deadline:
        group.reply.deadline_met = time.monotonic() - started <= deadline
    return Outcome(200, group.reply.whole())
