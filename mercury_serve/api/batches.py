"""`/v1/batches`"""

import asyncio
from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import FastAPI, Request
from pydantic import Field

from mercury_serve.api.body import read_body
from mercury_serve.api.catalogue import Catalogue
from mercury_serve.api.files import KEPT_SECONDS, Caller, whole_number
from mercury_serve.batch.rows import Json
from mercury_serve.batch.service.jobs import Jobs
from mercury_serve.batch.service.owners import Owners
from mercury_serve.batch.service.shelf import Shelf
from mercury_serve.batch.service.store import Store
from mercury_serve.protocol.body import Body
from mercury_serve.protocol.durations import seconds_in
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.parsing import parse_json
from mercury_serve.protocol.requests import ROUTES

_BODY_BYTES = 65_536


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=KEPT_SECONDS)


class NewBatch(Body):
    input_file_id: str
    endpoint: str
    completion_window: str = Field(max_length=32)
    metadata: (
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None
    ) = Field(None, max_length=16)
    output_expires_after: Expiry = Expiry(seconds=KEPT_SECONDS)


class Batches:
    def __init__(
        self,
        store: Store,
        caller: Caller,
        owners: Owners,
        catalogue: Catalogue,
        wake_runner: Callable[[], None],
    ) -> None:
        self._jobs, self._shelf, self._owners = Jobs(store), Shelf(store), owners
        self._caller, self._catalogue, self._wake_runner = caller, catalogue, wake_runner

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/batches")(self._create_batch)
        app.get("/v1/batches")(self._list_batches)
        app.get("/v1/batches/{batch_id}")(self._batch)
        app.post("/v1/batches/{batch_id}/cancel")(self._cancel_batch)

    async def _create_batch(self, request: Request) -> Json:
        key = self._caller(request)
        new = NewBatch.parse(parse_json(await read_body(request, _BODY_BYTES)))
        owner = await asyncio.to_thread(self._owners.of, key)
        if new.endpoint not in ROUTES:
            raise ApiError(
                400, f"endpoint must be {' or '.join(ROUTES)}", "invalid_value", "endpoint"
            )
        if not 1 <= (seconds := seconds_in(new.completion_window) or 0) <= KEPT_SECONDS:
            message = "completion_window must be a duration such as 24h, from 1s to 30d"
            raise ApiError(400, message, "invalid_value", "completion_window")
        file = await asyncio.to_thread(self._shelf.get, owner, new.input_file_id, "input_file_id")
        if file["purpose"] != "batch":
            raise ApiError(
                400, 'the input file\'s purpose must be "batch"', "invalid_value", "input_file_id"
            )
        fields = new.model_dump(exclude={"output_expires_after"})
        batch = await asyncio.to_thread(
            self._jobs.create,
            owner,
            key.name if key else None,
            self._catalogue.visible(key),
            fields,
            seconds,
            new.output_expires_after.seconds,
        )
        self._wake_runner()
        return batch

    def _list_batches(self, request: Request) -> Json:
        owner, query = self._owners.of(self._caller(request)), request.query_params
        return self._jobs.list(
            owner, query.get("after"), whole_number(query.get("limit"), "limit", 20, 100)
        )

    def _batch(self, batch_id: str, request: Request) -> Json:
        return self._jobs.get(self._owners.of(self._caller(request)), batch_id)

    def _cancel_batch(self, batch_id: str, request: Request) -> Json:
        return self._jobs.cancel(self._owners.of(self._caller(request)), batch_id)
