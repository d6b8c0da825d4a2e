"""The routes that take text: every kind of completion, and tokenising. A request's path starts at `_answer`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from mercury_serve.gateway.core.auth import Authenticator
from mercury_serve.gateway.core.models import Catalogue
from mercury_serve.gateway.core.threads import GRAMMARS, LARGE_BODIES, SMALL_BODIES
from mercury_serve.gateway.http_response import ActiveResponses, GenerationResponse
from mercury_serve.gateway.metrics import Metrics
from mercury_serve.gateway.rate_limiter import Account, RateLimiter, Rates
from mercury_serve.gateway.request_builder import build_request_group
from mercury_serve.gateway.responses_api import Conversation, ResponsesBuilder, ResponseStore
from mercury_serve.lanes import Lane
from mercury_serve.protocol.access import Key, tenant_of
from mercury_serve.protocol.body import parse_json
from mercury_serve.protocol.context import current_context
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.field_names import naming_fields
from mercury_serve.protocol.messages_api import MessagesBody
from mercury_serve.protocol.requests import (
    ChatRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from mercury_serve.protocol.responses_api import ResponsesBody
from mercury_serve.protocol.routes import ROUTES, RouteBody
from mercury_serve.text.estimate import fewest_tokens
from mercury_serve.text.prompts import chat_prompt

_LARGE_BYTES = 32_768

B = TypeVar("B")


class _Received(NamedTuple):
    """A parsed request, and how many bytes of text it comes to."""

    request: GenerationRequest
    size: int
    conversation: Conversation | None = None


class TextRoutes:
    """The handlers for completions and tokenising. Their method names appear in /openapi.json."""

    def __init__(
        self,
        catalogue: Catalogue,
        auth: Authenticator,
        rate_limiter: RateLimiter,
        responses: ActiveResponses,
        metrics: Metrics,
    ) -> None:
        self.catalogue, self.auth, self.rate_limiter = catalogue, auth, rate_limiter
        self.responses, self.metrics = responses, metrics
        self.response_store: ResponseStore | None = None
        """It is set by `with_batch_api`, which opens the database."""

    def add_to(self, app: FastAPI) -> None:
        for path in ROUTES:
            app.post(path)(self._answer)
        app.post("/v1/messages/count_tokens")(self._count_tokens)
        app.post("/v1/responses/input_tokens")(self._count_input_tokens)
        app.post("/tokenize")(self._tokenize)
        app.post("/detokenize")(self._detokenize)

    async def _count_tokens(self, request: Request) -> Response:
        return JSONResponse({"input_tokens": await self._num_tokens(request, MessagesBody.parse)})

    async def _count_input_tokens(self, request: Request) -> Response:
        first = self.catalogue.visible(self.auth.caller(request))[:1]

        def parse(raw: Any) -> ResponsesBody:
            lacks_model = first and isinstance(raw, dict) and raw.get("model") is None
            return ResponsesBody.parse(raw | {"model": first[0]} if lacks_model else raw)

        count = await self._num_tokens(request, parse)
        return JSONResponse({"object": "response.input_tokens", "input_tokens": count})

    async def _num_tokens(self, request: Request, parse: Callable[[Any], RouteBody]) -> int:
        key = self.auth.caller(request)
        chat, size, _ = await self._receive(
            request, key, parse, Account(self.rate_limiter, Rates())
        )
        assert isinstance(chat, ChatRequest)
        text = self.catalogue.require(chat.model, key).text
        with naming_fields(chat.field_names):
            return len((await _lane_for(size).run(tenant_of(key), chat_prompt, chat, text)).ids)

    async def _tokenize(self, request: Request) -> Response:
        return await self._reply(request, TokenizeRequest.parse, self.catalogue.tokenize)

    async def _detokenize(self, request: Request) -> Response:
        return await self._reply(request, DetokenizeRequest.parse, self.catalogue.detokenize)

    async def _reply(
        self, request: Request, parse: Callable[[Any], B], use: Callable[[B, Key | None], object]
    ) -> Response:
        key = self.auth.caller(request)
        data = await read_body(request, self.catalogue.settings.max_body_bytes)
        return await _lane_for(len(data)).run(
            tenant_of(key), lambda: JSONResponse(use(parse(parse_json(data)), key))
        )

    async def _answer(self, request: Request) -> Response:
        arrived, started = time.time(), time.monotonic()
        key, kind = self.auth.caller(request), ROUTES[request.scope["route"].path]
        facts, tenant = current_context().facts, tenant_of(key)
        account = Account(self.rate_limiter, Rates.of(key))

        body, size, conversation = await self._receive(request, key, kind.parse, account)
        model = self.catalogue.require(body.model, key)
        facts["model"] = model.name
        lane = _lane_for(size * body.num_readings, body.has_grammar)
        if lane is not SMALL_BODIES and account.is_limited:
            await account.require_room(await lane.run(tenant, fewest_tokens, body, model.text))
        group = await lane.run(
            tenant, build_request_group, body, model, key, arrived, request.headers
        )
        self.responses.require_accepting(request.scope)
        builder, objectives = group.builder, group.requests[0].objectives
        if refusal := await account.open(group.stated_tokens):
            raise refusal

        async def on_finish() -> None:
            if self.response_store and isinstance(builder, ResponsesBuilder) and builder.body.store:
                seconds_left = objectives.deadline - (time.monotonic() - started)
                builder.is_stored = await self.response_store.keep(
                    key, builder, conversation, seconds_left
                )

        async def on_end(outcome: str) -> None:
            facts.update(builder.summary(), outcome=outcome)
            await account.settle(self.metrics.ended(builder, outcome, key))

        return GenerationResponse(
            account.following(group.run(model.client), builder),
            builder,
            body.stream,
            started,
            objectives,
            self.responses,
            self.metrics,
            on_finish,
            on_end,
        )

    async def _receive(
        self,
        request: Request,
        key: Key | None,
        parse: Callable[[Any], RouteBody],
        account: Account,
    ) -> _Received:
        """Parses and translates the body off the event loop. Rates are checked before any costly part."""
        data = await read_body(request, self.catalogue.settings.max_body_bytes)
        tenant, store = tenant_of(key), self.response_store

        def parsed() -> GenerationRequest | ResponsesBody:
            body = parse(parse_json(data))
            if store and isinstance(body, ResponsesBody) and body.stored_param:
                return body
            return body.as_request()

        if len(data) > _LARGE_BYTES:
            await account.require_room()
        body = await _lane_for(len(data)).run(tenant, parsed)
        if isinstance(body, GenerationRequest):
            return _Received(body, len(data))
        assert store is not None
        await account.require_room()
        conversation = await store.conversation(key, body)
        size = len(data) + conversation.size
        chat = await _lane_for(size).run(tenant, body.as_request, conversation.items)
        return _Received(chat, size, conversation)


def _lane_for(size: int, has_grammar: bool = False) -> Lane:
    if size > _LARGE_BYTES:
        return LARGE_BODIES
    return GRAMMARS if has_grammar else SMALL_BODIES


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
