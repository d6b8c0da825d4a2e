"""The Responses API's routes for what it has stored. They are apart, as only a server with a store has them."""

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from mercury_serve.gateway.core.auth import Authenticator
from mercury_serve.gateway.core.models import Catalogue
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.queries import invalid_value, is_newest_first, whole_number
from mercury_serve.store.database import Store
from mercury_serve.store.files import listing
from mercury_serve.store.owners import Owners
from mercury_serve.store.response_store import ResponseStore
from mercury_serve.store.turns import Turns


class StoredResponseRoutes:
    """The names of its methods appear in /openapi.json."""

    def __init__(
        self, store: Store, owners: Owners, auth: Authenticator, catalogue: Catalogue
    ) -> None:
        self.store = ResponseStore(store, owners, catalogue.settings)
        self._auth, self._catalogue = auth, catalogue

    def add_to(self, app: FastAPI) -> None:
        app.get("/v1/responses/{response_id}")(self.retrieve_response)
        app.delete("/v1/responses/{response_id}")(self.delete_response)
        app.get("/v1/responses/{response_id}/input_items")(self.list_input_items)

    async def retrieve_response(self, response_id: str, request: Request) -> Response:
        key = self._auth.caller(request)
        return await self.store.read(key, lambda t: JSONResponse(t.response(response_id)))

    async def delete_response(self, response_id: str, request: Request) -> Json:
        await self.store.delete(self._auth.caller(request), response_id)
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

        return await self.store.read(key, page)
