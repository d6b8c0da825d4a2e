"""The routes. The same application serves under Ray Serve and under `--lite`."""

import asyncio
import hmac
import time
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from mercury_engines import RequestError
from mercury_serve.api.body import read_json_body
from mercury_serve.api.exchange import Exchange, Traffic, error_response
from mercury_serve.api.metrics import Metrics
from mercury_serve.config import Settings
from mercury_serve.protocol.errors import ApiError, internal_error, shutting_down
from mercury_serve.protocol.generation import Fleet, Job
from mercury_serve.protocol.replies import DUMMY_WARNING, Reply
from mercury_serve.protocol.requests import ChatRequest, CompletionRequest
from mercury_serve.text.model_text import ModelText


class Served(NamedTuple):
    """One of the service's models."""

    settings: Settings
    text: ModelText
    fleet: Fleet

    @property
    def marks(self) -> dict[str, str]:
        return {"warning": DUMMY_WARNING} if self.text.source.dummy else {}


class Api:
    def __init__(self, models: Sequence[Served]) -> None:
        self._settings = models[0].settings  # For what they all share.
        self._served = {model.settings.name: model for model in models}
        self._metrics = Metrics()
        self._created = int(time.time())
        self.traffic = Traffic()

        # No documentation pages: FastAPI's load their scripts from another site.
        self.app = FastAPI(openapi_url=None, redirect_slashes=False)
        self.app.get("/health")(self._health)
        self.app.get("/metrics")(self._scrape)
        keyed = APIRouter(prefix="/v1", dependencies=[Depends(self._authorise)])
        keyed.get("/models")(self._models)
        keyed.get("/models/{name:path}")(self._model)
        keyed.post("/chat/completions")(self._chat)
        keyed.post("/completions")(self._completion)
        self.app.include_router(keyed)
        for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
            self.app.add_exception_handler(kind, self._refuse)

    async def _health(self) -> Response:
        if not self.traffic.accepting:
            raise shutting_down()
        if not all([await model.fleet.is_ready() for model in self._served.values()]):
            raise ApiError(503, "no replica is ready", "not_ready")
        return JSONResponse({"status": "ok"})

    async def _scrape(self) -> Response:
        stats = await asyncio.gather(*(model.fleet.stats() for model in self._served.values()))
        body = self._metrics.render(dict(zip(self._served, stats, strict=True)))
        return Response(body, media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": await asyncio.gather(*map(self._model, self._served))}

    async def _model(self, name: str) -> dict[str, Any]:
        model = self._require_model(name)
        ladders = (
            {"calibrated": s.calibrated, "rungs": s.rungs} for s in await model.fleet.stats()
        )
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "mercury-serve",
            "max_model_len": model.text.limits.max_model_len,
            "ladder": next(ladders, None),
            **model.marks,
        }

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest)

    async def _completion(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest)

    async def _answer(
        self, request: Request, kind: type[ChatRequest] | type[CompletionRequest]
    ) -> Response:
        arrived = time.monotonic()
        body = kind.parse(await read_json_body(request, self._settings.max_body_bytes))
        model = self._require_model(body.model)
        deadline = body.deadline_seconds(
            request.headers.get("x-deadline-ms"), model.settings.deadline_ms
        )
        chat = isinstance(body, ChatRequest)
        job = Job(
            id=f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            prompt=await asyncio.to_thread(model.text.prompt_ids, body),
            sampling=body.sampling(),
            stop=tuple(body.stop),
            continues_prompt=not chat,
            priority=body.priority,
            deadline_seconds=deadline,
            min_quality=body.floor(),
            arrived=time.time() - (time.monotonic() - arrived),
            stream=body.stream,
        )
        if not self.traffic.accepting:
            raise shutting_down()
        reply = Reply(job.id, body.model, chat, len(job.prompt), body.stream_options, model.marks)
        return Exchange(
            partial(model.fleet.generate, job),
            reply,
            body.stream,
            arrived,
            deadline,
            self.traffic,
            self._metrics,
        )

    def _require_model(self, name: str) -> Served:
        if name not in self._served:
            known = ", ".join(map(repr, self._served))
            message = f"the model {name[:200]!r} does not exist; this server has {known}"
            raise ApiError(404, message, "model_not_found", "model")
        return self._served[name]

    async def _authorise(self, request: Request) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        expected = self._settings.api_key.get_secret_value().encode()
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            given.strip().encode("latin-1"), expected
        ):
            raise ApiError(
                401, "the API key is missing or wrong; send it as a Bearer token", "invalid_api_key"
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
        if request.method == "POST":
            self._metrics.requests.labels(refusal.code).inc()
        return error_response(refusal)
