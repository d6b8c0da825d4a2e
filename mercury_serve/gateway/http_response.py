"""Sends a reply over HTTP, streamed or whole, and cancels it as soon as the caller disconnects."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import Collection
from contextlib import aclosing, suppress

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mercury_serve.gateway.apis.table import APIS
from mercury_serve.gateway.core.handler import Handler
from mercury_serve.gateway.core.post import Post
from mercury_serve.gateway.core.request_group import RequestGroup
from mercury_serve.gateway.metrics import Metrics
from mercury_serve.protocol.context import current_context
from mercury_serve.protocol.errors import ApiError, internal_error, shutting_down
from mercury_serve.protocol.objectives import Objectives, Stopwatch
from mercury_serve.protocol.replica import ReplicaClient

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
KEEP_ALIVE_SECONDS = 10.0
"""Proxies close a connection that is silent for a minute, so an idle stream sends a comment this often."""
_LINGER_SECONDS = 1.0  # A client may send its next request just as its last one ends.
_ERROR_SEND_SECONDS = 2.0  # A client that has stopped reading must not hold up a shutdown.


def error_response(error: ApiError, scope: Scope) -> Response:
    """Answers in the shape of the API whose path this is, or lies under."""
    api = next((each for path, each in APIS.items() if scope["path"].startswith(path)), Handler)
    return JSONResponse(api.error_body(error), error.status, error.headers())


class InFlight:
    """The replies being sent, so that a shutdown can wait for them or abort them."""

    def __init__(self) -> None:
        self.accepting = True
        self.aborted = asyncio.Event()
        self.active: set[Response] = set()
        self._lingering: Collection[tuple[str, int]] = ()

    def require_accepting(self, scope: Scope) -> None:
        if not self.accepting and scope.get("client") not in self._lingering:
            raise shutting_down()

    async def drain(self, seconds: float, lingering: Collection[tuple[str, int]]) -> None:
        """Refuses new requests, gives the others `seconds` to finish, and then ends them with an error.

        `lingering` holds the addresses of clients whose requests are still accepted meanwhile.
        """
        self.accepting, self._lingering = False, lingering
        started = last_busy = time.monotonic()
        linger_seconds = min(seconds, _LINGER_SECONDS) if self._lingering else 0
        while self.active or time.monotonic() < last_busy + linger_seconds:
            if time.monotonic() >= started + seconds:
                self.aborted.set()
            last_busy = time.monotonic() if self.active else last_busy
            await asyncio.sleep(0.05)


class ReplySender(Response):
    """Sends one answer. Its headers wait for text or a keep-alive, so that an early error gets its status."""

    def __init__(
        self,
        post: Post,
        group: RequestGroup,
        client: ReplicaClient,
        stream: bool,
        arrived: float,
        in_flight: InFlight,
        metrics: Metrics,
    ) -> None:
        """`arrived` is monotonic time."""
        super().__init__()
        self._key, self._account, self._facts = post.key, post.account, current_context().facts
        self._deltas = post.account.following(group.run(client), group.reply)
        self._reply, self._objectives = group.reply, group.requests[0].objectives
        self._stream, self._arrived, self._stopwatch = stream, arrived, Stopwatch()
        self._in_flight, self._metrics = in_flight, metrics
        self._started = self._has_text = False
        self._last_sent = arrived  # Infinite once the stream has ended.
        self._sending = asyncio.Lock()
        self._outcome = "cancelled"
        self._reporting: asyncio.Future[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._in_flight.active.add(self)
        self._metrics.in_flight.inc()
        try:
            if error := await self._answer_until_interrupted(scope, receive, send):
                self._outcome = error.code
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ERROR_SEND_SECONDS):
                        await self._fail(error, scope, receive, send)
        finally:
            self._in_flight.active.discard(self)
            self._metrics.in_flight.dec()
            if not self._reply.is_finished:
                self._count_unanswered()
            await self._report_outcome()

    def _count_unanswered(self) -> None:
        """Callers who give up are the worst served, so they must count in the objective and TTFT metrics."""
        elapsed, model = time.monotonic() - self._arrived, self._reply.model
        verdicts = self._objectives.verdicts(self._stopwatch.taken(elapsed))
        self._metrics.unanswered(model, verdicts, self._outcome)
        if self._stream and not self._has_text and self._outcome == "cancelled":
            self._metrics.ttft.labels(model).observe(elapsed)

    async def _report_outcome(self) -> None:
        """Logs and charges once, before the last byte, so that the caller's next request sees the charge."""
        if self._reporting is None:
            self._facts.update(self._reply.summary(), outcome=self._outcome)
            used = self._metrics.ended(self._reply, self._outcome, self._key)
            self._reporting = asyncio.ensure_future(self._account.settle(used))
        await asyncio.shield(self._reporting)

    async def _answer_until_interrupted(
        self, scope: Scope, receive: Receive, send: Send
    ) -> ApiError | None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        tasks = [
            answering,
            asyncio.create_task(_wait_for_disconnect(receive)),
            asyncio.create_task(self._in_flight.aborted.wait()),
            *([asyncio.create_task(self._keep_alive(send))] if self._stream else []),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if answering.cancelled():
            return shutting_down() if self._in_flight.aborted.is_set() else None
        error = answering.exception()
        if error is None or isinstance(error, ApiError):
            return error
        # The exception's own message is left out: a filter's hook may have put the text in it.
        trace = "".join(traceback.format_tb(error.__traceback__))
        logger.error("Request %s failed with %s\n%s", self._reply.id, type(error).__name__, trace)
        return internal_error()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        async with aclosing(self._deltas) as deltas:
            async for delta in deltas:
                elapsed = time.monotonic() - self._arrived
                gap = self._stopwatch.note(delta.choice, delta.completion_tokens, elapsed)
                if self._stream and gap is not None:
                    self._metrics.inter_token.labels(reply.model).observe(gap)
                if delta.finish_reason:
                    self._judge()
                if self._stream:
                    chunks = reply.chunks(delta)
                else:
                    reply.add(delta)
                if is_last := bool(delta.finish_reason and reply.is_finished):
                    self._outcome = delta.finish_reason or ""
                    await reply.finish(self._objectives.deadline - elapsed)
                    self._metrics.answered(reply, self._judge(), self._stream)
                    await self._report_outcome()
                if not self._stream:
                    continue
                if not self._has_text:
                    self._has_text = True
                    self._metrics.ttft.labels(reply.model).observe(elapsed)
                if is_last:
                    chunks += reply.closing_chunks()
                if chunks:
                    await self._send(send, reply.encoded(chunks, is_last), is_last)
        if not self._stream:
            await JSONResponse(reply.whole())(scope, receive, send)

    def _judge(self) -> Objectives:
        """Gives the reply its verdicts as of now, and returns the times taken."""
        taken = self._stopwatch.taken(time.monotonic() - self._arrived)
        self._reply.judge(self._objectives, taken)
        return taken

    async def _keep_alive(self, send: Send) -> None:
        while True:
            due = self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic()
            await asyncio.sleep(min(due, KEEP_ALIVE_SECONDS))
            if time.monotonic() >= self._last_sent + KEEP_ALIVE_SECONDS:
                await self._send(send, self._reply.keep_alive())

    async def _send(self, send: Send, body: bytes, last: bool = False) -> None:
        async with self._sending:
            if self._last_sent == math.inf:
                return
            self._last_sent = math.inf if last else time.monotonic()
            if not self._started:
                self._started = True
                start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await send(start)
            await send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._started:
            await self._send(
                send, self._reply.encoded(self._reply.error_chunks(error), True), last=True
            )
        else:
            await error_response(error, scope)(scope, receive, send)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
