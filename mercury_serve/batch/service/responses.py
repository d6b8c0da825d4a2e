"""The routes of stored responses, and the store that `/v1/responses` reads and writes while it answers."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from mercury_engines import MercuryError
from mercury_serve.gateway.core.auth import Authenticator
from mercury_serve.gateway.core.models import Catalogue
from mercury_serve.gateway.responses_api import Conversation, ResponsesBuilder
from mercury_serve.lanes import Lane, LongWorkLane
from mercury_serve.protocol.access import Key, tenant_of
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.items import Json
from mercury_serve.protocol.queries import invalid_value, is_newest_first, whole_number
from mercury_serve.protocol.responses_api import ResponsesBody
from mercury_serve.store.database import Store, unavailable
from mercury_serve.store.files import listing
from mercury_serve.store.owners import Owners
from mercury_serve.store.response_rows import as_row
from mercury_serve.store.responses import Turns

logger = logging.getLogger(__name__)

T = TypeVar("T")

READ_SECONDS = 30.0
WRITE_SECONDS = 3.0
"""How long a finished answer waits for its copy to be stored."""
_LEAST_WRITE_SECONDS = 0.5  # A deadline shortens that wait, but not below this.
_SENDING_SECONDS = 0.1  # What it leaves of the deadline.


class StoredResponses:
    """A `ResponseStore` in the database. The names of its handlers appear in /openapi.json."""

    def __init__(
        self, store: Store, owners: Owners, auth: Authenticator, catalogue: Catalogue
    ) -> None:
        self._store, self._owners, self._auth, self._catalogue = store, owners, auth, catalogue
        # Reads go on while a write waits for a lock, so the two have threads of their own.
        self._reads = LongWorkLane("response-reads", threads=8, share=2)
        self._writes = Lane("response-writes", threads=8, share=2)

    def add_to(self, app: FastAPI) -> None:
        app.get("/v1/responses/{response_id}")(self.retrieve_response)
        app.delete("/v1/responses/{response_id}")(self.delete_response)
        app.get("/v1/responses/{response_id}/input_items")(self.list_input_items)

    async def retrieve_response(self, response_id: str, request: Request) -> Response:
        key = self._auth.caller(request)
        return await self._using(self._reads, key, lambda t: JSONResponse(t.response(response_id)))

    async def delete_response(self, response_id: str, request: Request) -> Json:
        await self._using(self._writes, self._auth.caller(request), lambda t: t.delete(response_id))
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    async def list_input_items(self, response_id: str, request: Request) -> Response:
        key, query = self._auth.caller(request), request.query_params
        limit = whole_number(query.get("limit"), "limit", 20, 100)
        step = -1 if is_newest_first(query) else 1

        def page(turns: Turns) -> Response:
            items = turns.input_items(response_id, self._catalogue.settings.max_body_bytes)[::step]
            if after := query.get("after"):
                if after not in (ids := [item["id"] for item in items]):
                    raise invalid_value("after must be the id of an item of this list", "after")
                items = items[ids.index(after) + 1 :]
            return JSONResponse(listing(items[:limit], len(items) > limit))

        return await self._using(self._reads, key, page)

    async def conversation(self, key: Key | None, body: ResponsesBody) -> Conversation:
        previous, limit = body.previous_response_id, self._catalogue.settings.max_body_bytes
        return await self._using(
            self._reads, key, lambda turns: turns.conversation(previous, body.items, limit)
        )

    async def keep(
        self,
        key: Key | None,
        answer: ResponsesBuilder,
        conversation: Conversation | None,
        seconds_left: float,
    ) -> bool:
        """An answer is worth more than its copy, so a store that fails or is slow only makes this false."""
        settings = self._catalogue.settings

        def write() -> Turns:
            turns = Turns(self._store, self._owners.of(key, will_write=True))
            row = as_row(
                answer.body.items, answer.whole(), answer.body.previous_response_id or None
            )
            sources = conversation.sources if conversation else ()
            turns.add(row, sources, settings.response_store_seconds, settings.response_store_bytes)
            return turns

        def take_back(written: Future[Turns]) -> None:
            """The caller has been told that nothing is stored, so nothing may be."""
            if not (written.cancelled() or written.exception()):
                self._writes.submit(tenant_of(key), written.result().delete, answer.id)

        seconds = min(WRITE_SECONDS, max(_LEAST_WRITE_SECONDS, seconds_left - _SENDING_SECONDS))
        writing = self._writes.submit(tenant_of(key), write)
        try:
            await asyncio.wait_for(asyncio.wrap_future(writing), seconds)
        except TimeoutError:
            writing.add_done_callback(take_back)
            logger.warning("A response was not stored, since that took over %.1f s", seconds)
        except (ApiError, MercuryError) as error:
            logger.warning("A response was not stored: %s", error)
        else:
            return True
        return False

    async def _using(self, lane: Lane, key: Key | None, use: Callable[[Turns], T]) -> T:
        try:
            async with asyncio.timeout(READ_SECONDS):
                return await lane.run(
                    tenant_of(key), lambda: use(Turns(self._store, self._owners.of(key)))
                )
        except TimeoutError:
            raise unavailable() from None
