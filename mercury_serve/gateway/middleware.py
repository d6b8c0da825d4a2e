"""The outermost layer of the gateway, which every HTTP request passes through."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mercury_serve.gateway.tracing import Tracing
from mercury_serve.logs import REQUESTS
from mercury_serve.protocol.context import REQUEST_CONTEXT, RequestContext

_USABLE_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_POLLED = ("/health", "/metrics")


class RequestMiddleware:
    """Gives each request an id and a `RequestContext`, and writes its log line and trace when it ends."""

    def __init__(
        self, app: ASGIApp, tracing: Tracing | None, host_echoes_id: bool, root_path: str
    ) -> None:
        """`host_echoes_id` is for Ray Serve, which gives every request an id and adds it to the response."""
        self._app, self._tracing, self._host_echoes_id = app, tracing, host_echoes_id
        self._prefix = root_path.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # A proxy may or may not strip the prefix, and probes never send it, so paths work both ways.
        if scope["path"] == self._prefix:
            await RedirectResponse(f"{self._prefix}/")(scope, receive, send)
            return
        if scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
        headers, started = Headers(scope=scope), time.monotonic()
        given = headers.get("x-request-id", "")
        request_id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        scope["context"] = context = RequestContext(request_id)
        is_polled = scope["path"] in _POLLED
        span = self._tracing.begin(headers, context) if self._tracing and not is_polled else None

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.facts["status"] = message["status"]
                message["headers"] = list(message.get("headers", ()))
                sent = MutableHeaders(scope=message)
                sent["x-request-id"] = request_id
                if self._host_echoes_id and request_id == given:
                    del sent["x-request-id"]
            await send(message)

        token = REQUEST_CONTEXT.set(context)
        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            context.facts = {"status": 500} | context.facts | {"outcome": "server_error"}
            raise
        finally:
            # The route's pattern is logged instead of the path, which is text that the caller wrote.
            route = getattr(scope.get("route"), "path", None)
            failovers = len(context.failovers)
            context.facts |= {"method": scope["method"], "route": route, "failovers": failovers}
            if self._tracing and span:
                self._tracing.end(span, context)
            if not is_polled and REQUESTS.isEnabledFor(logging.INFO):
                seconds = round(time.monotonic() - started, 4)
                REQUESTS.info("request", extra={"facts": context.facts | {"seconds": seconds}})
            REQUEST_CONTEXT.reset(token)
