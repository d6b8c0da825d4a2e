"""Answers the rows of a batch job, for both `mercury batch` and `/v1/batches`."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import NamedTuple, TypeVar

from mercury_engines import RequestError
from mercury_serve.gateway.core.models import ServedModel
from mercury_serve.gateway.core.reply import ResponseBuilder
from mercury_serve.gateway.core.request_group import RequestGroup
from mercury_serve.gateway.rate_limiter import Account
from mercury_serve.gateway.request_builder import build_request_group
from mercury_serve.lanes import sharing_the_gil
from mercury_serve.offline.rows import Outcome, RowRequest
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError, bad_row, internal_error
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.objectives import Stopwatch
from mercury_serve.protocol.replica import ReplicaRequest
from mercury_serve.protocol.requests import GenerationRequest
from mercury_serve.protocol.routes import ROUTES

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


def parse_request(request: RowRequest) -> GenerationRequest:
    """Parses a row's request. Streaming options are dropped, because a row is never streamed."""
    body = {name: value for name, value in request.body.items() if name not in _STREAMING_FIELDS}
    return ROUTES[request.url].parse(body).as_request()


async def answer(
    resolve: Callable[[], tuple[GenerationRequest, ServedModel]],
    key: Key | None = None,
    adjust: Callable[[ReplicaRequest], ReplicaRequest] = lambda request: request,
    quota: TenantQuota | None = None,
    outages: int = 1,
) -> Outcome:
    """Generates one row's response, waiting for room if the queue is full.

    `resolve` returns the request and its model, and `adjust` is applied to each replica request. A server error
    is tried three times. A 503 gets `outages` such rounds, so that replicas have time to come back.
    """

    def build() -> tuple[RequestGroup, ServedModel, Format | None]:
        # Only a server's job has a quota, and live requests beside it.
        with sharing_the_gil() if quota else nullcontext():
            request, model = resolve()
            return build_request_group(request, model, key, time.time()), model, request.format()

    for tries in count(1):
        try:
            group, model, form = await asyncio.get_running_loop().run_in_executor(
                _TOKENISING, build
            )
            return _held_to_schema(await _generate(group, model, adjust, quota), form)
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
) -> ResponseBuilder:
    group = replace(group, requests=list(map(adjust, group.requests)))
    deltas = group.run(model.client, waits_for_room=True)
    if quota:
        await quota.wait_for(group.stated_tokens)
        deltas = quota.account.following(deltas, group.builder)
    started, stopwatch = time.monotonic(), Stopwatch()
    try:
        async for delta in deltas:
            group.builder.add(delta)
            stopwatch.note(delta.choice, delta.completion_tokens, time.monotonic() - started)
    finally:
        if quota:
            used = group.builder.usage()["total_tokens"] * bool(group.builder.choices)
            await quota.account.settle(used)
    taken = stopwatch.taken(time.monotonic() - started)
    group.builder.verdicts = group.requests[0].objectives.verdicts(taken)
    return group.builder


def _held_to_schema(builder: ResponseBuilder, form: Format | None) -> Outcome:
    """No one reads a row as it arrives, so a broken answer fails. The error keeps it, as `answer`."""
    body, is_json = builder.whole(), form is not None and form.kind == "json"
    for choice in builder.choices.values():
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
