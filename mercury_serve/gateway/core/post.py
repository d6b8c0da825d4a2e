"""A request's body as it arrived, with what a handler may need in order to read it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mercury_serve.gateway.core.models import Catalogue
from mercury_serve.gateway.core.rate_limiter import Account
from mercury_serve.gateway.core.threads import lane_for
from mercury_serve.protocol.access import Key, tenant_of
from mercury_serve.protocol.body import parse_json

if TYPE_CHECKING:  # A server with no store never loads SQLAlchemy.
    from mercury_serve.store.response_store import ResponseStore

T = TypeVar("T")


class Post(NamedTuple):
    data: bytearray
    key: Key | None
    account: Account
    catalogue: Catalogue
    store: "ResponseStore | None"

    async def read(self, parse: Callable[[Any], T]) -> T:
        """Decodes the JSON and calls `parse` on it, off the event loop."""
        lane = lane_for(len(self.data))
        return await lane.run(tenant_of(self.key), lambda: parse(parse_json(self.data)))
