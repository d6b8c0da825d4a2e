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
from mercury_serve.gateway.core.auth import Authenticator
from mercury_serve.gateway.core.models import Catalogue, ServedModel
from mercury_serve.gateway.http_response import ActiveResponses, error_response
from mercury_serve.gateway.metrics import Metrics, ModelState
from mercury_serve.gateway.middleware import RequestMiddleware
from mercury_serve.gateway.pod_gauges import pod_gauges
from mercury_serve.gateway.rate_limiter import LocalRateLimiter, RateLimiter
from mercury_serve.gateway.routes import TextRoutes
from mercury_serve.gateway.tracing import Tracing
from mercury_serve.protocol.access import tenant_of
from mercury_serve.protocol.body import Body
from mercury_serve.protocol.context import RequestContext
from mercury_serve.protocol.errors import ApiError, internal_error, not_ready, shutting_down
from mercury_serve.protocol.messages_api import MessagesBody
from mercury_serve.protocol.replica import ReplicaClient
from mercury_serve.protocol.requests import DetokenizeRequest, TokenizeRequest
from mercury_serve.protocol.responses_api import ResponsesBody
from mercury_serve.protocol.routes import ROUTES
from mercury_serve.reloading import log_if_refused, watch

_ROUTES_WITH_MODELS = ("/v1/chat/completions", "/v1/fim/completions", "/v1/edit/completions")

Peers = Callable[[], Awaitable[Sequence[Sequence[Metric]]]]  # Fetches every gateway's metrics.


class Api:
    """One gateway: the FastAPI application in `app`, and the state that its routes share."""

    def __init__(
        self,
        models: Sequence[ServedModel],
        rate_limiter: RateLimiter | None = None,
        peers: Peers | None = None,
        metrics: Metrics | None = None,
        *,
        host_echoes_id: bool = False,
    ) -> None:
        """With several gateways, they share `rate_limiter`, and `peers` lets any of them report all metrics."""
        self.catalogue = Catalogue(models)
        settings = self.catalogue.settings
        self.auth = Authenticator(settings)
        self._peers = peers
        self.metrics = metrics or Metrics(list(self.catalogue.models))
        self.responses = ActiveResponses()
        self._tracing = Tracing.configured(settings.otlp_endpoint)
        self.bodies: dict[str, type[Body]] = {
            **ROUTES,
            "/v1/messages/count_tokens": MessagesBody,
            "/v1/responses/input_tokens": ResponsesBody,
            "/tokenize": TokenizeRequest,
            "/detokenize": DetokenizeRequest,
        }
        self.run_batch_jobs: Callable[[], Coroutine[None, None, None]] | None = None
        """Set by `with_batch_api`. It runs for as long as the application does."""
        self._batch_task: asyncio.Task[None] | None = None

        # FastAPI's documentation pages are off, because they load their scripts from another site.
        self.app = app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=self._lifespan)
        app.get("/health")(self._health)
        app.get("/metrics")(self._scrape)
        app.get("/openapi.json", include_in_schema=False)(self._openapi)
        for path in ("/v1/models", *(f"{route}/models" for route in _ROUTES_WITH_MODELS)):
            app.get(path)(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        self.rate_limiter = limiter = rate_limiter or LocalRateLimiter()
        self.text_routes = TextRoutes(
            self.catalogue, self.auth, limiter, self.responses, self.metrics
        )
        self.text_routes.add_to(app)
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
        app.add_middleware(
            RequestMiddleware,
            tracing=self._tracing,
            host_echoes_id=host_echoes_id,
            root_path=settings.root_path,
        )

    def reconfigure(self, models: Sequence[Settings]) -> None:
        """Applies all of the models' live settings, or raises `MercuryError` and applies none."""
        served = list(self.catalogue.models.values())
        fresh = [replace(old, settings=new) for old, new in zip(served, models, strict=True)]
        self.auth.load(models[0])
        self.catalogue.models.update({model.settings.name: model for model in fresh})

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        if self.run_batch_jobs:
            self._batch_task = asyncio.create_task(self.run_batch_jobs())
        watching = asyncio.create_task(watch(self.catalogue.settings.keys_file, self._reread_keys))
        yield
        watching.cancel()
        await self._stop_batch_jobs()
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    async def _reread_keys(self) -> None:
        with log_if_refused("keys_file", self.metrics.rejected):
            await asyncio.to_thread(self.auth.reread_file)

    async def drain(self, seconds: float) -> None:
        """Gives requests `seconds` to finish. Batch jobs stop at once, to resume elsewhere or on restart."""
        await asyncio.gather(self.responses.drain(seconds), self._stop_batch_jobs())

    async def _stop_batch_jobs(self) -> None:
        if task := self._batch_task:
            self._batch_task = None
            task.cancel()
            await asyncio.wait([task])

    async def _health(self) -> Response:
        if not self.responses.accepting:
            raise shutting_down()
        if not all([await model.client.is_ready() for model in self.catalogue.models.values()]):
            raise not_ready()
        return JSONResponse({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        models, is_visible = self.catalogue.models, self._metrics_filter(request)
        states = asyncio.gather(*(_state_of(model.client) for model in models.values()))
        counts = await self._peers() if self._peers else ()
        by_model = dict(zip(models, await states, strict=True))
        body = self.metrics.render(by_model, counts, is_visible)
        if self.catalogue.settings.lite:
            replicas = [stats for state in by_model.values() for stats in state.replicas]
            body += pod_gauges(replicas, self.catalogue.settings.max_adapters, is_visible)
        return Response(body, media_type=CONTENT_TYPE_LATEST)

    def _metrics_filter(self, request: Request) -> Callable[[Mapping[str, str]], bool]:
        """Anyone sees the service-wide metrics, a key also sees its tenant's, and the operator sees all."""
        if self.auth.is_operator(request):
            return lambda labels: True
        key = self.auth.find(request)
        # Models are filtered too, because an adapter's name may reveal a tenant.
        models = {"", *(self.catalogue.visible(key) if key else self.catalogue.models)}
        tenants = {None, tenant_of(key)}
        return lambda labels: labels.get("tenant") in tenants and labels.get("model", "") in models

    async def _openapi(self) -> Response:
        return JSONResponse(self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        servers = [{"url": self.catalogue.settings.root_path.rstrip("/") or "/"}]
        return describe(self.app, self.bodies) | {"servers": servers}

    async def _models(self, request: Request) -> dict[str, Any]:
        route = request.scope["path"].removesuffix("/models")
        key = self.auth.caller(request)
        return await self.catalogue.listing(key, route if route in _ROUTES_WITH_MODELS else None)

    async def _model(self, name: str, request: Request) -> dict[str, Any]:
        return await self.catalogue.card(name, self.auth.caller(request))

    async def _refuse(self, request: Request, error: Exception) -> Response:
        """Turns any exception from a route into an error in its API's shape, and records the outcome."""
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
                message = f"there is no route {request.method} {request.url.path[:200]}"
                refusal = ApiError(error.status_code, message, "unknown_route")
            case ClientDisconnect():
                refusal = ApiError(400, "the body ended early", "cancelled")
            case _:
                refusal = internal_error()
        context: RequestContext = request.scope["context"]
        context.facts["outcome"] = refusal.code
        if request.method == "POST" and not is_batch:
            model, tenant, key = map(context.facts.get, ("model", "tenant", "key"))
            self.metrics.count(refusal.code, model or "", tenant, key)
        response = error_response(refusal, request.scope)
        response.headers["x-request-id"] = context.id or ""  # A 500 bypasses the middleware.
        return response


async def _state_of(client: ReplicaClient) -> ModelState:
    return ModelState(await client.stats(), await client.num_wanted())


_ERROR = {"description": "`error`, with `message`, `type`, `param` and `code`"}
_RESPONSES = {"200": {"description": "See docs/api.md"}, "4XX": _ERROR, "503": _ERROR}


def describe(app: FastAPI, bodies: Mapping[str, type[Body]]) -> dict[str, Any]:
    """Builds the OpenAPI document. Routes parse their own bodies, so `bodies` gives each POST route's type."""
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths = app.openapi()["paths"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            operation["responses"] = _RESPONSES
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
