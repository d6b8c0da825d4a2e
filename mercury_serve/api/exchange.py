"""Sends one answer over HTTP, and stops the work behind it the moment nobody is listening."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mercury_serve.api.metrics import Metrics
from mercury_serve.protocol.errors import ApiError, internal_error, shutting_down
from mercury_serve.protocol.generation import Delta
from mercury_serve.protocol.replies import Reply

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LAST_WORDS_SECONDS = 2.0  # A client that has stopped reading must not hold up a shutdown.


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body(), error.status, error.headers())


class Traffic:
    """The exchanges in progress, so that a shutdown can wait for them or cut them."""

    def __init__(self) -> None:
        self.accepting = True
        self.cut = asyncio.Event()
        self.exchanges: set[Exchange] = set()

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, give the others `seconds` to finish, then end them with an error."""
        self.accepting = False
        deadline = time.monotonic() + seconds
        while self.exchanges:
            if time.monotonic() >= deadline:
                self.cut.set()
            await asyncio.sleep(0.05)


class Exchange(Response):
    """Headers wait for the first delta, so that a refusal still gets its own status."""

    def __init__(
        self,
        generate: Callable[[], AsyncGenerator[Delta, None]],
        reply: Reply,
        stream: bool,
        arrived: float,
        deadline_seconds: float | None,
        traffic: Traffic,
        metrics: Metrics,
    ) -> None:
        super().__init__()
        self._generate = generate
        self._reply = reply
        self._stream = stream
        self._arrived = arrived
        self._deadline_seconds = deadline_seconds
        self._traffic = traffic
        self._metrics = metrics
        self._started = False
        self._outcome = "cancelled"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._traffic.exchanges.add(self)
        self._metrics.in_flight.inc()
        try:
            error = await self._answer_until_interrupted(scope, receive, send)
            if error:
                self._outcome = error.code
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LAST_WORDS_SECONDS):
                        await self._fail(error, scope, receive, send)
        finally:
            self._traffic.exchanges.discard(self)
            self._metrics.in_flight.dec()
            self._metrics.requests.labels(self._outcome).inc()

    async def _answer_until_interrupted(
        self, scope: Scope, receive: Receive, send: Send
    ) -> ApiError | None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        tasks = [
            answering,
            asyncio.create_task(_disconnect(receive)),
            asyncio.create_task(self._traffic.cut.wait()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if answering.cancelled():
            return shutting_down() if self._traffic.cut.is_set() else None
        error = answering.exception()
        if error is None or isinstance(error, ApiError):
            return error
        logger.error("Request %s failed", self._reply.id, exc_info=error)
        return internal_error()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = Delta("", 0)
        async with aclosing(self._generate()) as deltas:
            async for delta in deltas:
                elapsed = time.monotonic() - self._arrived
                if delta.ending and self._deadline_seconds:
                    ending = replace(delta.ending, deadline_met=elapsed <= self._deadline_seconds)
                    delta = replace(delta, ending=ending)
                if delta.ending:
                    self._outcome = delta.ending.reason
                    self._metrics.finished(delta.ending, self._reply.prompt_tokens, elapsed)
                if not self._stream:
                    answer = answer.followed_by(delta)
                    continue
                chunks = self._reply.chunks(delta, first=not self._started)
                if not self._started:
                    self._started = True
                    self._metrics.first_token.observe(elapsed)
                    await send(
                        {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                    )
                await _send_events(send, chunks, last=delta.ending is not None)
        if not self._stream:
            await JSONResponse(self._reply.whole(answer))(scope, receive, send)

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._started:
            await _send_events(send, [error.body()], last=True)
        else:
            await error_response(error)(scope, receive, send)


async def _send_events(send: Send, events: list[dict[str, Any]], last: bool) -> None:
    # ASCII only: some clients split lines at Unicode separators, which an answer may contain.
    body = b"".join(
        b"data: " + json.dumps(event, separators=(",", ":")).encode() + b"\n\n" for event in events
    )
    await send(
        {
            "type": "http.response.body",
            "body": body + b"data: [DONE]\n\n" * last,
            "more_body": not last,
        }
    )


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
