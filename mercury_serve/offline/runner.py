"""Answers the rows of a batch job, for both `mercury batch` and `/v1/batches`."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, TypeVar

from mercury_engines import RequestError
from mercury_serve.gateway.apis.table import APIS
from mercury_serve.gateway.core.handler import Handler
from mercury_serve.gateway.core.models import ServedModel
from mercury_serve.gateway.core.rate_limiter import Account
from mercury_serve.gateway.core.reply import Reply
from mercury_serve.gateway.core.request_group import RequestGroup
from mercury_serve.lanes import sharing_the_gil
from mercury_serve.offline.rows import Outcome, RowRequest
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError, bad_row, internal_error
from mercury_serve.protocol.objectives import Stopwatch
from mercury_serve.protocol.replica import ReplicaRequest

logger = logging.getLogger(__name__)

_STREAMING_FIELDS = ("stream", "stream_options", "diffusing")
# Rows are tokenised on threads of their own, so that no live request waits behind them.
_TOKENISING = ThreadPoolExecutor(2, "batch-rows")
_TRIES = 3
_FIRST_PAUSE_SECONDS, _OUTAGE_PAUSE_SECONDS = 0.5, 10.0
_FLUSH_SECONDS = 0.25

R = TypeVar("R")
T = TypeVar("T")


class TenantQuota(NamedTuple):
    """A tenant's rate limits. Its rows queue on `lock` until the limits admit them."""

    account: Account
    lock: asyncio.Lock

    async def wait_for(self, tokens: int) -> None:
        async with self.lock:
            while refusal := await self.account.open(tokens):
                # Check again within a second, because finishing rows refund their unused tokens.
                await asyncio.sleep(min(refusal.retry_seconds, 1.0))


async def run_rows(
    rows: AsyncIterator[R],
    answer_row: Callable[[R], Awaitable[T]],
    limit: Callable[[], int],
    flush: Callable[[list[T]], Awaitable[None]],
) -> None:
    """Keeps `limit()` rows in flight until the rows run out or the limit is 0.

    `flush` gets the finished rows four times a second, even if there are none, and once more on any exit.
    """
    running: set[asyncio.Future[T]] = set()
    finished: list[T] = []
    flushed = time.monotonic()
    try:
        while max_running := limit():
            while len(running) < max_running and (row := await anext(rows, None)) is not None:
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


def parse_request(request: RowRequest) -> Handler[Any]:
    """Parses a row's request. Streaming options are dropped, because a row is never streamed."""
    body = {name: value for name, value in request.body.items() if name not in _STREAMING_FIELDS}
    return APIS[request.url].parse(body)


async def answer(
    resolve: Callable[[], tuple[Handler[Any], ServedModel]],
    key: Key | None = None,
    adjust: Callable[[ReplicaRequest], ReplicaRequest] = lambda request: request,
    quota: TenantQuota | None = None,
    outages: int = 1,
) -> Outcome:
    """Generates one row's response, waiting for room if the queue is full.

    `resolve` returns the request and its model, and `adjust` is applied to each replica request. A server error
    is tried three times. A 503 gets `outages` such rounds, so that replicas have time to come back.
    """

    def build() -> tuple[RequestGroup, ServedModel, bool]:
        # Only a server's job has a quota, and live requests beside it.
        with sharing_the_gil() if quota else nullcontext():
            handler, model = resolve()
            return handler.group(model, key, time.time()), model, handler.answers_in_json

    for tries in count(1):
        try:
            group, model, is_json = await asyncio.get_running_loop().run_in_executor(
                _TOKENISING, build
            )
            return _held_to_schema(await _generate(group, model, adjust, quota), is_json)
        except RequestError as error:
            return Outcome.of(ApiError.of(error))
        except ApiError as error:
            outcome = Outcome.of(error)
        except Exception as error:
            # A filter hook's message may quote the row, so it is not logged.
            logger.error("A row failed with %s", type(error).__name__)
            return Outcome.of(internal_error())
        rounds, in_round = divmod(tries, _TRIES)
        is_over = not in_round and (outcome.status != 503 or rounds == outages)
        if is_over or not outcome.may_be_retried:
            break
        pause = _FIRST_PAUSE_SECONDS * 2**in_round if in_round else _OUTAGE_PAUSE_SECONDS
        await asyncio.sleep(pause)
    return outcome


async def _generate(
    group: RequestGroup,
    model: ServedModel,
    adjust: Callable[[ReplicaRequest], ReplicaRequest],
    quota: TenantQuota | None,
) -> Reply:
    group = replace(group, requests=list(map(adjust, group.requests)))
    deltas = group.run(model.client, waits_for_room=True)
    if quota:
        await quota.wait_for(group.stated_tokens)
        deltas = quota.account.following(deltas, group.reply)
    started, stopwatch = time.monotonic(), Stopwatch()
    try:
        async for delta in deltas:
            group.reply.add(delta)
            stopwatch.note(delta.choice, delta.completion_tokens, time.monotonic() - started)
    finally:
        if quota:
            await quota.account.settle(group.reply.usage().total if group.reply.choices else 0)
    taken = stopwatch.taken(time.monotonic() - started)
    group.reply.judge(group.requests[0].objectives, taken)
    return group.reply


def _held_to_schema(reply: Reply, is_json: bool) -> Outcome:
    """No one reads a row as it arrives, so a broken answer fails. The error keeps it, as `answer`."""
    body = reply.whole()
    for choice in reply.choices.values():
        if choice.finish_reason == "length" and choice.schema_error:
            message = "the answer reached its token limit inside the JSON; raise max_tokens"
            error = bad_row(message, "max_tokens", "incomplete_json")
        elif choice.schema_error:
            error = bad_row(choice.schema_error, code="schema_violation")
        elif is_json and choice.finish_reason == "content_filter":
            error = bad_row("the content filter stopped the JSON answer", code="content_filter")
        else:
            continue
        return Outcome(error.status, error.body() | {"answer": body})
    return Outcome(200, body)
