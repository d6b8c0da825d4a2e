"""The routes that take text: every kind of completion, and tokenising. A request's path starts at `_answer`."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from mercury_serve.gateway.auth import Authenticator
from mercury_serve.gateway.http_response import ActiveResponses, GenerationResponse
from mercury_serve.gateway.metrics import Metrics
from mercury_serve.gateway.models import Catalogue, ServedModel
from mercury_serve.gateway.rate_limiter import Account, RateLimiter, Rates
from mercury_serve.gateway.request_builder import build_request_group
from mercury_serve.gateway.request_group import RequestGroup
from mercury_serve.gateway.responses_api import ResponsesBuilder
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.body import Body, parse_json
from mercury_serve.protocol.context import current_context
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.items import Json
from mercury_serve.protocol.messages_api import MessagesBody
from mercury_serve.protocol.requests import (
    ChatRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from mercury_serve.protocol.responses_api import StoredResponses
from mercury_serve.protocol.routes import ROUTES
from mercury_serve.text.prompts import chat_prompt

_LARGE_BODY_BYTES = 32_768

B = TypeVar("B", bound=Body)
T = TypeVar("T")


class ResponseStore(StoredResponses, Protocol):
    def keep(self, conversation: list[Json], response: Json) -> None:
        """Stores a response after the items that it answers, and sets its `store` if that succeeds."""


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
        self.response_store: Callable[[Key | None], ResponseStore] | None = None
        """Gives a caller's stored responses. It is set by `with_batch_api`, which opens the database."""
        # Large bodies have their own threads, so that a flood of them delays no small one.
        self._large_body_threads = ThreadPoolExecutor(2, "large-bodies")
        # So do bodies with a grammar, which may take seconds to compile however small it is.
        self._grammar_threads = ThreadPoolExecutor(4, "grammars")

    def add_to(self, app: FastAPI) -> None:
        for path in ROUTES:
            app.post(path)(self._answer)
        app.post("/v1/messages/count_tokens")(self._count_tokens)
        app.post("/tokenize")(self._tokenize)
        app.post("/detokenize")(self._detokenize)

    async def _count_tokens(self, request: Request) -> Response:
        key = self.auth.caller(request)

        def count(chat: ChatRequest) -> Response:
            ids = chat_prompt(chat, self.catalogue.require(chat.model, key).text).ids
            return JSONResponse({"input_tokens": len(ids)})

        return await self._with_body(
            request, lambda raw: MessagesBody.parse(raw).as_request(), count
        )

    async def _tokenize(self, request: Request) -> Response:
        key = self.auth.caller(request)
        return await self._with_body(
            request,
            TokenizeRequest.parse,
            lambda body: JSONResponse(self.catalogue.tokenize(body, key)),
        )

    async def _detokenize(self, request: Request) -> Response:
        key = self.auth.caller(request)
        return await self._with_body(
            request,
            DetokenizeRequest.parse,
            lambda body: JSONResponse(self.catalogue.detokenize(body, key)),
        )

    async def _answer(self, request: Request) -> Response:
        arrived, started = time.time(), time.monotonic()
        key, kind = self.auth.caller(request), ROUTES[request.scope["route"].path]
        facts = current_context().facts

        stored = self.response_store(key) if self.response_store else None

        def prepare(body: GenerationRequest) -> tuple[bool, ServedModel, RequestGroup]:
            model = self.catalogue.require(body.model, key)
            facts["model"] = body.model
            return (
                body.stream,
                model,
                build_request_group(body, model, key, arrived, request.headers),
            )

        stream, model, group = await self._with_body(
            request, lambda raw: kind.parse(raw).as_request(stored), prepare
        )
        self.responses.require_accepting(request.scope)
        account, builder = Account(self.rate_limiter, Rates.of(key)), group.builder
        if refusal := await account.open(group.stated_tokens):
            raise refusal

        async def on_end(outcome: str) -> None:
            facts.update(builder.summary(), outcome=outcome)
            await account.settle(self.metrics.ended(builder, outcome, key))
            if (
                stored
                and isinstance(builder, ResponsesBuilder)
                and builder.body.store
                and builder.whole()
            ):
                await asyncio.to_thread(stored.keep, builder.body.conversation, builder.whole())

        deltas = account.following(group.run(model.client), builder)
        objectives = group.requests[0].objectives
        return GenerationResponse(
            deltas, builder, stream, started, objectives, self.responses, self.metrics, on_end
        )

    async def _with_body(
        self, request: Request, parse: Callable[[Any], B], use: Callable[[B], T]
    ) -> T:
        """Parses the body's JSON and returns `use(body)`. Both run off the event loop."""
        run = asyncio.get_running_loop().run_in_executor
        data = await read_body(request, self.catalogue.settings.max_body_bytes)
        threads = self._large_body_threads if len(data) > _LARGE_BODY_BYTES else None
        body = await run(threads, lambda: parse(parse_json(data)))
        has_grammar = isinstance(body, GenerationRequest) and body.has_grammar
        return await run(threads or (self._grammar_threads if has_grammar else None), use, body)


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
