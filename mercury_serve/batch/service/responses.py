"""The stored responses of `/v1/responses`, which share the database of files and jobs."""

import json
import logging
import time
from collections.abc import Callable

from fastapi import FastAPI, Request
from sqlalchemy import select

from mercury_engines import MercuryError
from mercury_serve.batch.service.owners import Owners
from mercury_serve.batch.service.store import Store, responses
from mercury_serve.gateway.responses_api import response_id_of
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.items import Json

logger = logging.getLogger(__name__)


class TenantResponses:
    """One caller's view of the store, for one request. The methods block on the database."""

    def __init__(self, store: Store, owners: Owners, key: Key | None, seconds: float) -> None:
        self._store, self._owners, self._key, self._seconds = store, owners, key, seconds
        self._read: dict[str, tuple[list[Json], Json]] = {}

    def keep(self, conversation: list[Json], response: Json) -> None:
        """An answer is worth more than its copy, so a failure only leaves `store` false."""
        try:
            owner = self._owners.of(self._key, will_write=True)
            content = json.dumps([conversation, response | {"store": True}])
            row = {"id": response["id"], "owner": owner, "expires": time.time() + self._seconds}
            with self._store.transaction() as connection:
                connection.execute(responses.insert().values(**row, content=content))
            response["store"] = True
        except (ApiError, MercuryError) as error:
            logger.warning("A response was not stored: %s", error)

    def response(self, response_id: str, param: str | None = None) -> Json:
        return self._row(response_id, param)[1]

    def conversation(self, response_id: str) -> list[Json]:
        given, response = self._row(response_id, "previous_response_id")
        return [*given, *response["output"]]

    def item(self, item_id: str) -> Json:
        items: list[Json] = self.response(response_id_of(item_id), "input")["output"]
        for item in items:
            if item["id"] == item_id:
                return item
        raise _not_found(item_id, "input")

    def delete(self, response_id: str) -> None:
        self.response(response_id)
        with self._store.transaction() as connection:
            connection.execute(responses.delete().where(responses.c.id == response_id))

    def _row(self, response_id: str, param: str | None) -> tuple[list[Json], Json]:
        if response_id not in self._read:
            content = None
            if self._store.exists and response_id.isascii() and response_id.isprintable():
                is_own = responses.c.owner == self._owners.of(self._key)
                query = select(responses.c.content).where(responses.c.id == response_id, is_own)
                with self._store.transaction(writes=False) as connection:
                    content = connection.scalar(query.where(responses.c.expires > time.time()))
            if content is None:
                raise _not_found(response_id, param)
            self._read[response_id] = json.loads(content)
        return self._read[response_id]


def sweep_responses(store: Store) -> None:
    with store.transaction() as connection:
        connection.execute(responses.delete().where(responses.c.expires < time.time()))


def add_response_routes(app: FastAPI, of_caller: Callable[[Request], TenantResponses]) -> None:
    @app.get("/v1/responses/{response_id}")
    def retrieve_response(response_id: str, request: Request) -> Json:
        return of_caller(request).response(response_id)

    @app.delete("/v1/responses/{response_id}")
    def delete_response(response_id: str, request: Request) -> Json:
        of_caller(request).delete(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}


def _not_found(name: str, param: str | None) -> ApiError:
    message = f"{name!r:.80} is not stored; it has expired, or was made with store: false or by another tenant"
    return ApiError(404, message, "response_not_found", param)
