"""The HTTP application. The same one serves under Ray Serve and under `--lite`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import Metric
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from mercury_engines import RequestError
from mercury_serve import __version__
from mercury_serve.config import Settings
from mercury_serve.gateway import playground
from mercury_serve.gateway.auth import Authenticator
from mercury_serve.gateway.http_response import ActiveResponses, error_response
from mercury_serve.gateway.metrics import Metrics, ModelState
from mercury_serve.gateway.middleware import RequestMiddleware
from mercury_serve.gateway.models import Catalogue, ServedModel
from mercury_serve.gateway.rate_limiter import LocalRateLimiter, RateLimiter
from mercury_serve.gateway.routes import TextRoutes
from mercury_serve.gateway.tracing import Tracing
from mercury_serve.protocol.access import tenant_of
from mercury_serve.protocol.body import Body
from mercury_serve.protocol.context import RequestContext
from mercury_serve.protocol.errors import ApiError, internal_error, not_ready, shutting_down
from mercury_serve.protocol.replica import ReplicaClient
from mercury_serve.protocol.requests import ROUTES, DetokenizeRequest, TokenizeRequest
from mercury_serve.reloading import keeping_the_old, watch

_LISTED = ("/v1/chat/completions", "/v1/fim/completions", "/v1/edit/completions")

Peers = Callable[[], Awaitable[Sequence[Sequence[Metric]]]]


class Api:
    def __init__(
        self,
        models: Sequence[ServedModel],
        rate_limiter: RateLimiter | None = None,
        peers: Peers | None = None,
        metrics: Metrics | None = None,
        *,
        host_echoes_id: bool = False,
    ) -> None:
        """One of several gateways shares its `rate_limiter`, and asks its `peers` for their counts."""
        self.catalogue = Catalogue(models)
        settings = self.catalogue.settings
        self.auth = Authenticator(settings)
        self._peers = peers
        self.metrics = metrics or Metrics(list(self.catalogue.models))
        self.traffic = ActiveResponses()
        self._tracing = Tracing.configured(settings.otlp_endpoint)
        self.bodies: dict[str, type[Body]] = {
            **ROUTES,
            "/tokenize": TokenizeRequest,
            "/detokenize": DetokenizeRequest,
        }
        self.run_batch_jobs: Callable[[], Coroutine[None, None, None]] | None = None
        """Set by `with_batch_api`. It runs for as long as the application does."""
        self._jobs: asyncio.Task[None] | None = None

        # No documentation pages: FastAPI's load their scripts from another site.
        self.app = app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=self._running)
        app.get("/health")(self._health)
        app.get("/metrics")(self._scrape)
        app.get("/openapi.json", include_in_schema=False)(self._openapi)
        for path in ("/v1/models", *(f"{route}/models" for route in _LISTED)):
            app.get(path)(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        self.rate_limiter = rate_limiter = rate_limiter or LocalRateLimiter()
        TextRoutes(self.catalogue, self.auth, rate_limiter, self.traffic, self.metrics).add_to(app)
        playground.add_to(app)
        for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, self._refuse)
        if settings.cors_origins:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=settings.cors_origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id", "X-Should-Retry"],
            )
        app.add_middleware(RequestMiddleware, tracing=self._tracing, host_echoes_id=host_echoes_id)

    def reconfigure(self, models: Sequence[Settings]) -> None:
        """Take all of their live settings, or raise `MercuryError` and take none."""
        served = list(self.catalogue.models.values())
        fresh = [replace(old, settings=new) for old, new in zip(served, models, strict=True)]
        self.auth.load(models[0])
        self.catalogue.models.update({model.settings.name: model for model in fresh})

    @asynccontextmanager
    async def _running(self, app: FastAPI) -> AsyncIterator[None]:
        settings = self.catalogue.settings
        if self.run_batch_jobs:
            self._jobs = asyncio.create_task(self.run_batch_jobs())
        watching = asyncio.create_task(watch(settings.keys_file, self._reread_keys))
        yield
        watching.cancel()
        await self._stop_jobs()
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    async def _reread_keys(self) -> None:
        with keeping_the_old("keys_file", self.metrics.rejected):
            await asyncio.to_thread(self.auth.reread_file)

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
        if not all([await model.client.is_ready() for model in self.catalogue.models.values()]):
            raise not_ready()
        return JSONResponse({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        models, shows = self.catalogue.models, self._metrics_for(request)
        states = asyncio.gather(*(_state_of(model.client) for model in models.values()))
        counts = await self._peers() if self._peers else ()
        body = self.metrics.render(dict(zip(models, await states, strict=True)), counts, shows)
        return Response(body, media_type=CONTENT_TYPE_LATEST)

    def _metrics_for(self, request: Request) -> Callable[[Mapping[str, str]], bool]:
        """Anyone sees the service's own, a key also its tenant's, and the operator all."""
        if self.auth.is_operator(request):
            return lambda labels: True
        key = self.auth.find(request)
        # An adapter's name may be a tenant's.
        models = {"", *(self.catalogue.visible(key) if key else self.catalogue.models)}
        tenants = {None, tenant_of(key)}
        return lambda labels: labels.get("tenant") in tenants and labels.get("model", "") in models

    async def _openapi(self) -> Response:
        return JSONResponse(self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        return describe(self.app, self.bodies)

    async def _models(self, request: Request) -> dict[str, Any]:
        route = request.scope["path"].removesuffix("/models")
        return await self.catalogue.listing(
            self.auth.caller(request), route if route in _LISTED else None
        )

    async def _model(self, name: str, request: Request) -> dict[str, Any]:
        return await self.catalogue.card(name, self.auth.caller(request))

    async def _refuse(self, request: Request, error: Exception) -> Response:
        is_batch = request.url.path.startswith(("/v1/files", "/v1/batches"))
        match error:
            case ApiError():
                refusal = error
            case RequestError():
                refusal = ApiError.of(error)
            case HTTPException() if is_batch and not self.catalogue.settings.batch_api:
                message = "files and batches are turned off on this server (the setting batch_api)"
                refusal = ApiError(404, message, "unknown_route")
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
        context: RequestContext = request.scope["context"]
        context.facts["outcome"] = refusal.code
        if request.method == "POST" and not is_batch:
            facts = context.facts
            self.metrics.count(
                refusal.code, facts.get("model", ""), facts.get("tenant"), facts.get("key")
            )
        response = error_response(refusal)
        response.headers["x-request-id"] = context.id or ""  # A crash's reply passes no middleware.
        return response


async def _state_of(client: ReplicaClient) -> ModelState:
    return ModelState(await client.stats(), await client.num_wanted())


_ERROR = {"description": "`error`, with `message`, `type`, `param` and `code`"}


def describe(app: FastAPI, bodies: Mapping[str, type[Body]]) -> dict[str, Any]:
    """`bodies` has the type that each POST route reads."""
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths = app.openapi()["paths"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            operation["responses"] = {
                "200": {"description": "See docs/api.md"},
                "4XX": _ERROR,
                "503": _ERROR,
            }
            if path in bodies and method == "post":
                content = {"application/json": {"schema": references[bodies[path], "validation"]}}
                operation["requestBody"] = {"required": True, "content": content}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Mercury Serve", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}, {}],
    }
