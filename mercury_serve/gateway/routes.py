"""The routes that take text: those of every API, and tokenising. A request's path starts at `_answer`."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from mercury_serve.gateway.apis.table import APIS, TOKEN_COUNTS
from mercury_serve.gateway.core.auth import Authenticator
from mercury_serve.gateway.core.models import Catalogue
from mercury_serve.gateway.core.post import Post
from mercury_serve.gateway.core.rate_limiter import Account, RateLimiter, Rates
from mercury_serve.gateway.core.threads import LARGE_BYTES, SMALL_BODIES, lane_for
from mercury_serve.gateway.http_response import InFlight, ReplySender
from mercury_serve.gateway.metrics import Metrics
from mercury_serve.protocol.access import tenant_of
from mercury_serve.protocol.body import Body
from mercury_serve.protocol.context import current_context
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.requests import DetokenizeRequest, TokenizeRequest

if TYPE_CHECKING:
    from mercury_serve.store.response_store import ResponseStore


def text_bodies() -> dict[str, type[Body]]:
    """Returns the body of each route, for /openapi.json."""
    bodies = {path: api.body_type for path, api in APIS.items()}
    bodies |= {path: body for path, (body, _) in TOKEN_COUNTS.items()}
    return bodies | {"/tokenize": TokenizeRequest, "/detokenize": DetokenizeRequest}


@dataclass
class TextRoutes:
    """The names of its routes' methods appear in /openapi.json."""

    _catalogue: Catalogue
    _auth: Authenticator
    _rate_limiter: RateLimiter
    _in_flight: InFlight
    _metrics: Metrics
    _store: "ResponseStore | None"

    def add_to(self, app: FastAPI) -> None:
        for path in APIS:
            app.post(path)(self._answer)
        for path, (_, count) in TOKEN_COUNTS.items():
            app.post(path, name=f"_{count.__name__}")(self._count)
        app.post("/tokenize")(self._tokenize)
        app.post("/detokenize")(self._detokenize)

    async def _answer(self, request: Request) -> Response:
        arrived, started = time.time(), time.monotonic()
        post = await self._read(request, is_charged=True)
        handler, size = await APIS[request.scope["route"].path].receive(post)
        key, account = post.key, post.account
        model, tenant = self._catalogue.require(handler.body.model, key), tenant_of(key)
        current_context().facts["model"] = model.name
        lane = lane_for(size * handler.num_readings, handler.has_grammar)
        if lane is not SMALL_BODIES and account.is_limited:
            await account.require_room(await lane.run(tenant, handler.fewest_tokens, model.text))
        group = await lane.run(tenant, handler.group, model, key, arrived, request.headers)
        self._in_flight.require_accepting(request.scope)
        if refusal := await account.open(group.stated_tokens):
            raise refusal
        return ReplySender(
            post, group, model.client, handler.streams, started, self._in_flight, self._metrics
        )

    async def _count(self, request: Request) -> Response:
        _, count = TOKEN_COUNTS[request.scope["route"].path]
        return JSONResponse(await count(await self._read(request)))

    async def _tokenize(self, request: Request) -> Response:
        post = await self._read(request)
        return await post.read(lambda raw: JSONResponse(self._catalogue.tokenize(raw, post.key)))

    async def _detokenize(self, request: Request) -> Response:
        post = await self._read(request)
        return await post.read(lambda raw: JSONResponse(self._catalogue.detokenize(raw, post.key)))

    async def _read(self, request: Request, is_charged: bool = False) -> Post:
        """Checks the key, and before a large body is parsed, its rates."""
        key = self._auth.caller(request)
        account = Account(self._rate_limiter, Rates.of(key) if is_charged else Rates())
        data = await read_body(request, self._catalogue.settings.max_body_bytes)
        if len(data) > LARGE_BYTES:
            await account.require_room()
        return Post(data, key, account, self._catalogue, self._store)


async def read_body(request: Request, max_bytes: int) -> bytearray:
    """Reads the body, and raises a 413 as soon as it is known to exceed `max_bytes`."""
    too_large = ApiError(413, f"the body is larger than {max_bytes} bytes", "request_too_large")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return body
