"""Sends one answer over HTTP, and stops the work behind it the moment nobody is listening."""

import asyncio
import json
import logging
import math
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mercury_serve.gateway.metrics import Metrics
from mercury_serve.protocol.errors import ApiError, internal_error, shutting_down
from mercury_serve.protocol.responses import ChoiceDelta, ResponseBuilder

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
KEEP_ALIVE_SECONDS = 10.0
"""Proxies end a connection that is silent for a minute."""
_LAST_WORDS_SECONDS = 2.0  # A client that has stopped reading must not hold up a shutdown.


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body(), error.status, error.headers())


class ActiveResponses:
    """The exchanges in progress, so that a shutdown can wait for them or cut them."""

    def __init__(self) -> None:
        self.accepting = True
        self.cut = asyncio.Event()
        self.exchanges: set[GenerationResponse] = set()

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, give the others `seconds` to finish, then end them with an error."""
        self.accepting = False
        deadline = time.monotonic() + seconds
        while self.exchanges:
            if time.monotonic() >= deadline:
                self.cut.set()
            await asyncio.sleep(0.05)


class GenerationResponse(Response):
    """Headers wait for the first text or keep-alive, so that a quick refusal gets its own status."""

    def __init__(
        self,
        changes: AsyncGenerator[ChoiceDelta, None],
        reply: ResponseBuilder,
        stream: bool,
        arrived: float,
        deadline_seconds: float | None,
        traffic: ActiveResponses,
        metrics: Metrics,
        account: Callable[[str], Awaitable[None]],
    ) -> None:
        """`account` is told the outcome, whatever it is."""
        super().__init__()
        self._changes = changes
        self._account = account
        self._reply = reply
        self._stream = stream
        self._arrived = arrived
        self._deadline_seconds = deadline_seconds
        self._traffic = traffic
        self._metrics = metrics
        self._started = self._has_text = False
        self._last_sent = arrived
        self._sending = asyncio.Lock()
        self._outcome = "cancelled"
        self._settling: asyncio.Future[None] | None = None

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
            if not self._reply.is_finished:
                self._count_unanswered()
            await self._settle()

    def _count_unanswered(self) -> None:
        """Callers who give up are the worst served, so they must show in the figures."""
        elapsed, model = time.monotonic() - self._arrived, self._reply.model
        is_late = self._deadline_seconds and elapsed > self._deadline_seconds
        if is_late and self._outcome not in ("overloaded", "deadline_unreachable"):
            self._metrics.missed_deadline(model)
        if self._stream and not self._has_text and self._outcome == "cancelled":
            self._metrics.first_token.labels(model).observe(elapsed)

    async def _settle(self) -> None:
        """Once. It comes before an answer's last byte, so that the caller's next request sees it."""
        if self._settling is None:
            self._settling = asyncio.ensure_future(self._account(self._outcome))
        await asyncio.shield(self._settling)

    async def _answer_until_interrupted(
        self, scope: Scope, receive: Receive, send: Send
    ) -> ApiError | None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        tasks = [
            answering,
            asyncio.create_task(_disconnect(receive)),
            asyncio.create_task(self._traffic.cut.wait()),
            *([asyncio.create_task(self._keep_alive(send))] if self._stream else []),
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
        # The exception's own message is left out: a filter's hook may have put the text in it.
        trace = "".join(traceback.format_tb(error.__traceback__))
        logger.error("Request %s failed with %s\n%s", self._reply.id, type(error).__name__, trace)
        return internal_error()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        async with aclosing(self._changes) as changes:
            async for change in changes:
                elapsed = time.monotonic() - self._arrived
                if self._deadline_seconds:
                    reply.deadline_met = elapsed <= self._deadline_seconds
                if self._stream:
                    chunks = reply.chunks(change)
                else:
                    reply.add(change)
                if is_last := bool(change.finish_reason and reply.is_finished):
                    self._outcome = change.finish_reason or ""
                    self._metrics.answered(reply, elapsed)
                    await self._settle()
                if not self._stream:
                    continue
                if not self._has_text:
                    self._has_text = True
                    self._metrics.first_token.labels(reply.model).observe(elapsed)
                if chunks:
                    await self._send(send, _events(chunks), is_last)
        if not self._stream:
            await JSONResponse(reply.whole())(scope, receive, send)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            due = self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic()
            await asyncio.sleep(min(due, KEEP_ALIVE_SECONDS))
            if time.monotonic() >= self._last_sent + KEEP_ALIVE_SECONDS:
                await self._send(send, b": keep-alive\n\n")

    async def _send(self, send: Send, body: bytes, last: bool = False) -> None:
        async with self._sending:
            if self._last_sent == math.inf:
                return
            self._last_sent = math.inf if last else time.monotonic()
            if not self._started:
                self._started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
            body += b"data: [DONE]\n\n" * last
            await send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._started:
            await self._send(send, _events([error.body()]), last=True)
        else:
            await error_response(error)(scope, receive, send)


def _events(events: list[dict[str, Any]]) -> bytes:
    # ASCII only: some clients split lines at Unicode separators, which an answer may contain.
    return b"".join(
        b"data: " + json.dumps(event, separators=(",", ":")).encode() + b"\n\n" for event in events
    )


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
