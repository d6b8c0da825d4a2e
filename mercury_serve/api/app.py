"""The routes. The same application serves under Ray Serve and under `--lite`."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from mercury_engines import RequestError
from mercury_serve.answers.plan import Plan, plan_for
from mercury_serve.answers.run import changes_of
from mercury_serve.answers.served import Served
from mercury_serve.api import playground
from mercury_serve.api.batches import Batches, NewBatch
from mercury_serve.api.body import read_body
from mercury_serve.api.catalogue import Catalogue
from mercury_serve.api.exchange import Exchange, Traffic, error_response
from mercury_serve.api.files import Files
from mercury_serve.api.keys import Keyring
from mercury_serve.api.ledger import Ledger, LocalLedger, Rates
from mercury_serve.api.metrics import Metrics
from mercury_serve.api.openapi import describe
from mercury_serve.batch.service.runner import Runner
from mercury_serve.batch.service.store import Store
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.body import Body
from mercury_serve.protocol.errors import ApiError, internal_error, shutting_down
from mercury_serve.protocol.parsing import parse_json
from mercury_serve.protocol.requests import (
    ROUTES,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)

_LISTED = ("/v1/chat/completions", "/v1/fim/completions", "/v1/edit/completions")
_LARGE_BODY = 32_768

B = TypeVar("B", bound=Body)
T = TypeVar("T")
Peers = Callable[[], Awaitable[Sequence[Sequence[Metric]]]]


class Api:
    def __init__(
        self,
        models: Sequence[Served],
        ledger: Ledger | None = None,
        peers: Peers | None = None,
        name: str | None = None,
    ) -> None:
        """One of several gateways has a `name`, shares its `ledger`, and asks its `peers` for their counts."""
        self._settings = models[0].settings  # For what they all share.
        self._catalogue = Catalogue(models)
        self._keyring = Keyring(self._settings)
        self._ledger = ledger or LocalLedger()
        self._peers = peers
        # Large bodies queue for threads of their own, where a flood of schemas delays no small one.
        self._heavy = ThreadPoolExecutor(2, "large-bodies")
        self.metrics = Metrics(name)
        self.traffic = Traffic()
        self._store = Store(self._settings.batch_store_url)
        self._runner = Runner(
            self._store, self._catalogue.models, self._keyring.by_name, self.metrics.charged
        )
        self._jobs: asyncio.Task[None] | None = None

        # No documentation pages: FastAPI's load their scripts from another site.
        self.app = app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=self._running)
        app.get("/health")(self._health)
        app.get("/metrics")(self._scrape)
        app.get("/openapi.json", include_in_schema=False)(self._openapi)
        for path in ("/v1/models", *(f"{route}/models" for route in _LISTED)):
            app.get(path)(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        for path in ROUTES:
            app.post(path)(self._answer)
        app.post("/tokenize")(self._tokenize)
        app.post("/detokenize")(self._detokenize)
        Files(self._store, self._caller, self._settings.max_file_bytes).add_to(app)
        Batches(self._store, self._caller, self._catalogue, self._runner.wake).add_to(app)
        playground.add_to(app)
        for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, self._refuse)
        if self._settings.cors_origins:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=self._settings.cors_origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )

    @asynccontextmanager
    async def _running(self, app: FastAPI) -> AsyncIterator[None]:
        self._jobs = asyncio.create_task(self._runner.run())
        yield
        await self._stop_jobs()

    async def drain(self, seconds: float) -> None:
        """Batch jobs are put down at once, for another gateway or the next start to take up."""
        await asyncio.gather(self.traffic.drain(seconds), self._stop_jobs())

    async def _stop_jobs(self) -> None:
        if jobs := self._jobs:
            self._jobs = None
            jobs.cancel()
            await asyncio.wait([jobs])

    async def _health(self) -> Response:
        if not self.traffic.accepting:
            raise shutting_down()
        if not all([await model.fleet.is_ready() for model in self._catalogue.models.values()]):
            raise ApiError(503, "no replica is ready", "not_ready")
        return JSONResponse({"status": "ok"})

    async def _scrape(self) -> Response:
        models = self._catalogue.models
        stats = await asyncio.gather(*(model.fleet.stats() for model in models.values()))
        counts = await self._peers() if self._peers else ()
        body = self.metrics.render(dict(zip(models, stats, strict=True)), counts)
        return Response(body, media_type=CONTENT_TYPE_LATEST)

    async def _openapi(self) -> Response:
        return JSONResponse(self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        return describe(
            self.app,
            {
                **ROUTES,
                "/tokenize": TokenizeRequest,
                "/detokenize": DetokenizeRequest,
                "/v1/batches": NewBatch,
            },
        )

    async def _models(self, request: Request) -> dict[str, Any]:
        route = request.scope["path"].removesuffix("/models")
        return await self._catalogue.listing(
            self._caller(request), route if route in _LISTED else None
        )

    async def _model(self, name: str, request: Request) -> dict[str, Any]:
        return await self._catalogue.card(name, self._caller(request))

    async def _tokenize(self, request: Request) -> Response:
        key = self._caller(request)
        return await self._with_body(
            request, TokenizeRequest, lambda body: JSONResponse(self._catalogue.tokenize(body, key))
        )

    async def _detokenize(self, request: Request) -> Response:
        key = self._caller(request)
        return await self._with_body(
            request,
            DetokenizeRequest,
            lambda body: JSONResponse(self._catalogue.detokenize(body, key)),
        )

    async def _answer(self, request: Request) -> Response:
        arrived, key, header = (
            time.time(),
            self._caller(request),
            request.headers.get("x-deadline-ms"),
        )
        started = time.monotonic()

        def lay_out(body: GenerationRequest) -> tuple[bool, Served, Plan]:
            model = self._catalogue.require(body.model, key)
            return body.stream, model, plan_for(body, model, key, arrived, header)

        stream, model, plan = await self._with_body(
            request, ROUTES[request.scope["route"].path], lay_out
        )
        if not self.traffic.accepting:
            raise shutting_down()
        rates = Rates(key.name, key.requests_per_minute, key.tokens_per_minute) if key else None
        if (
            rates
            and (rates.requests or rates.tokens)
            and (spent := await self._ledger.take(rates, plan.stated_tokens))
        ):
            raise spent

        async def account(outcome: str) -> None:
            used = self.metrics.ended(plan.reply, outcome, key.name if key else None)
            if rates and rates.tokens:
                await self._ledger.settle(rates, used - plan.stated_tokens)

        return Exchange(
            changes_of(plan, model.fleet),
            plan.reply,
            stream,
            started,
            plan.jobs[0].deadline_seconds,
            self.traffic,
            self.metrics,
            account,
        )

    def _caller(self, request: Request) -> Key | None:
        request.state.key = key = self._keyring.caller(request.headers)
        return key

    async def _with_body(self, request: Request, kind: type[B], use: Callable[[B], T]) -> T:
        """Parses the body and uses it, both off the event loop."""
        data = await read_body(request, self._settings.max_body_bytes)
        return await asyncio.get_running_loop().run_in_executor(
            self._heavy if len(data) > _LARGE_BODY else None,
            lambda: use(kind.parse(parse_json(data))),
        )

    async def _refuse(self, request: Request, error: Exception) -> Response:
        match error:
            case ApiError():
                refusal = error
            case RequestError():
                refusal = ApiError.of(error)
            case HTTPException():
                refusal = ApiError(
                    error.status_code,
                    f"there is no route {request.method} {request.url.path[:200]}",
                    "unknown_route",
                )
            case ClientDisconnect():
                refusal = ApiError(400, "the body ended early", "cancelled")
            case _:
                refusal = internal_error()
        if request.method == "POST" and not request.url.path.startswith(
            ("/v1/files", "/v1/batches")
        ):
            key = getattr(request.state, "key", None)
            self.metrics.count(refusal.code, key.name if key else None)
        return error_response(refusal)
