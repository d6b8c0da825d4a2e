"""The HTTP application. The same one serves under Ray Serve and under `--lite`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from mercury_engines import RequestError
from mercury_serve.config import Settings
from mercury_serve.gateway import playground
from mercury_serve.gateway.apis.table import APIS
from mercury_serve.gateway.core.auth import Authenticator
from mercury_serve.gateway.core.models import Catalogue, ServedModel
from mercury_serve.gateway.core.rate_limiter import LocalRateLimiter, RateLimiter
from mercury_serve.gateway.http_response import InFlight, error_response
from mercury_serve.gateway.metrics import Metrics, ModelState
from mercury_serve.gateway.middleware import RequestMiddleware
from mercury_serve.gateway.openapi import describe
from mercury_serve.gateway.pod_gauges import pod_gauges
from mercury_serve.gateway.routes import TextRoutes, text_bodies
from mercury_serve.gateway.tracing import Tracing
from mercury_serve.protocol.access import tenant_of
from mercury_serve.protocol.body import Body
from mercury_serve.protocol.context import RequestContext
from mercury_serve.protocol.errors import ApiError, internal_error, not_ready, shutting_down
from mercury_serve.protocol.replica import ReplicaClient
from mercury_serve.reloading import log_if_refused, watch

if TYPE_CHECKING:
    from mercury_serve.gateway.apis.stored_responses import StoredResponseRoutes
    from mercury_serve.store.database import Store
    from mercury_serve.store.owners import Owners

_ROUTES_WITH_MODELS = ("/v1/chat/completions", "/v1/fim/completions", "/v1/edit/completions")

Peers = Callable[[], Awaitable[Sequence[Sequence[Metric]]]]  # Fetches every gateway's metrics.


class Shared(NamedTuple):
    """What a gateway shares with its batch service."""

    catalogue: Catalogue
    auth: Authenticator
    rate_limiter: RateLimiter
    metrics: Metrics
    store: "Store"
    owners: "Owners"


class BatchService(Protocol):
    bodies: Mapping[str, type[Body]]

    def add_to(self, app: FastAPI) -> None: ...

    async def run(self) -> None:
        """Runs jobs until it is cancelled."""


class Api:
    """One gateway: the FastAPI application in `app`, and the state that its routes share."""

    def __init__(
        self,
        models: Sequence[ServedModel],
        store: "Store | None",
        batch_service: Callable[[Shared], BatchService],
        rate_limiter: RateLimiter | None = None,
        peers: Peers | None = None,
        metrics: Metrics | None = None,
        *,
        host_echoes_id: bool = False,
    ) -> None:
        """With several gateways, they share `rate_limiter`, and `peers` lets any of them report all metrics."""
        self.catalogue = Catalogue(models, {path: api.needs_template for path, api in APIS.items()})
        settings, limiter = self.catalogue.settings, rate_limiter or LocalRateLimiter()
        self.auth = Authenticator(settings)
        self.metrics = metrics or Metrics(list(self.catalogue.models))
        self.in_flight = InFlight()
        self._peers, self._store = peers, store
        self._tracing = Tracing.configured(settings.otlp_endpoint)
        self._batches, stored = self._using_store(batch_service, limiter)
        self._batch_task: asyncio.Task[None] | None = None
        parts = self.catalogue, self.auth, limiter, self.in_flight, self.metrics
        text = TextRoutes(*parts, stored.store if stored else None)
        self.app = self._application(host_echoes_id)
        for routes in (text, self._batches, stored):
            if routes:
                routes.add_to(self.app)

    def _using_store(
        self, batch_service: Callable[[Shared], BatchService], limiter: RateLimiter
    ) -> "tuple[BatchService | None, StoredResponseRoutes | None]":
        """Returns those of the store's two users that are turned on. Importing them loads SQLAlchemy."""
        if (store := self._store) is None:
            return None, None
        from mercury_serve.gateway.apis.stored_responses import StoredResponseRoutes
        from mercury_serve.store.owners import Owners

        catalogue, auth, settings = self.catalogue, self.auth, self.catalogue.settings
        owners = Owners(store, settings.deployment_id or "", lambda: auth.tenants)
        shared = Shared(catalogue, auth, limiter, self.metrics, store, owners)
        return (
            batch_service(shared) if settings.batch_api else None,
            StoredResponseRoutes(store, owners, auth, catalogue)
            if settings.response_store_seconds
            else None,
        )

    def _application(self, host_echoes_id: bool) -> FastAPI:
        settings = self.catalogue.settings
        # FastAPI's documentation pages are off, because they load their scripts from another site.
        app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=self._lifespan)
        app.get("/health")(self._health)
        app.get("/metrics")(self._scrape)
        app.get("/openapi.json", include_in_schema=False)(self._openapi)
        for path in ("/v1/models", *(f"{route}/models" for route in _ROUTES_WITH_MODELS)):
            app.get(path)(self._models)
        app.get("/v1/models/{name:path}")(self._model)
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
        return app

    def reconfigure(self, models: Sequence[Settings]) -> None:
        """Applies all of the models' live settings, or raises `MercuryError` and applies none."""
        served = list(self.catalogue.models.values())
        fresh = [replace(old, settings=new) for old, new in zip(served, models, strict=True)]
        self.auth.load(models[0])
        self.catalogue.models.update({model.settings.name: model for model in fresh})

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        if self._batches:
            self._batch_task = asyncio.create_task(self._batches.run())
        tasks = [asyncio.create_task(watch(self.catalogue.settings.keys_file, self._reread_keys))]
        if self._store:
            from mercury_serve.store.response_store import expire_responses

            tasks.append(asyncio.create_task(expire_responses(self._store)))
        yield
        for task in tasks:
            task.cancel()
        await self._stop_batch_jobs()
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    async def _reread_keys(self) -> None:
        with log_if_refused("keys_file", self.metrics.rejected):
            await asyncio.to_thread(self.auth.reread_file)

    async def drain(self, seconds: float, lingering: Collection[tuple[str, int]] = ()) -> None:
        """Gives requests `seconds` to finish. Batch jobs stop at once, to resume elsewhere or on restart."""
        await asyncio.gather(self.in_flight.drain(seconds, lingering), self._stop_batch_jobs())

    async def _stop_batch_jobs(self) -> None:
        if task := self._batch_task:
            self._batch_task = None
            task.cancel()
            await asyncio.wait([task])

    async def _health(self) -> Response:
        if not self.in_flight.accepting:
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
        bodies = {**text_bodies(), **(self._batches.bodies if self._batches else {})}
        return describe(self.app, bodies) | {"servers": servers}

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
