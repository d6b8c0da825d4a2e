"""An owner's stored responses. Each turn is stored once, and names the turns that it builds on."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from sqlalchemy import ColumnElement, Connection, literal, select
from sqlalchemy.dialects import postgresql, sqlite

from mercury_engines import RequestError
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.items import require_few
from mercury_serve.store.database import Store
from mercury_serve.store.response_rows import as_response, is_input_item, response_id_of
from mercury_serve.store.tables import response_bytes, responses

_PAGE_ROWS = 500


class Conversation(NamedTuple):
    """Every item that the model is to read for a request that builds on stored responses."""

    items: list[Json]
    size: int
    """In bytes of JSON."""
    sources: frozenset[str]
    """The ids of the stored responses that it is made from."""


class Turns:
    """The methods block on the database, and raise a 404 for what the owner has not stored."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner

    def add(self, row: Json, sources: Collection[str], seconds: float, max_bytes: int) -> None:
        """Stores a turn for `seconds`, and keeps the `sources` that it builds on for as long."""
        expires = time.time() + seconds
        with self._store.transaction() as connection:
            used = self._lock(connection)
            if used + row["bytes"] > max_bytes:
                used -= self._remove(connection, responses.c.expires <= time.time())
            if used + row["bytes"] > max_bytes:
                message = f"its tenant has used its response_store_bytes, which is {max_bytes}"
                raise ApiError(507, message, "storage_full")
            renewal = responses.update().where(responses.c.id.in_(sources)).values(expires=expires)
            if sources and connection.execute(renewal).rowcount < len(sources):
                raise ApiError(404, "a response that it builds on is gone", "response_not_found")
            connection.execute(responses.insert().values(**row, owner=self._owner, expires=expires))
            self._count(connection, row["bytes"])

    def response(self, response_id: str) -> Json:
        query = select(responses.c.output, responses.c.details).where(self._is_current)
        if found := self._store.read(query.where(responses.c.id == _clean(response_id))):
            return as_response(*found[0])
        raise _not_found(response_id, None)

    def delete(self, response_id: str) -> None:
        self.response(response_id)
        with self._store.transaction() as connection:
            self._lock(connection)
            self._remove(connection, responses.c.id == response_id)

    def sweep(self) -> None:
        is_more = True
        while is_more:
            with self._store.transaction() as connection:
                self._lock(connection)
                is_more = self._remove(connection, responses.c.expires <= time.time()) > 0

    def conversation(self, previous: str | None, items: Sequence[Json], limit: int) -> Conversation:
        """Returns `items` after the turns that lead to `previous`, if all of it fits in `limit` bytes."""
        turns = self._chain(previous, "previous_response_id") if previous else []
        if turns and turns[0].parent:
            raise _not_found(turns[0].parent, "previous_response_id")
        given = [*_items_of(turns), *items]
        # A turn may have no item, so the turns are counted too.
        require_few(max(len(given), len(turns)))
        referred = self._referred(given, limit)
        resolved, size = [], 0
        for item in given:
            if item["type"] == "item_reference" and item["id"] not in referred:
                raise _not_found(item["id"], "input")
            resolved.append(referred[item["id"]] if item["type"] == "item_reference" else item)
            size += len(to_json(resolved[-1]))
            _require_within(size, limit)
        sources = {*(turn.id for turn in turns), *map(response_id_of, referred)}
        return Conversation(resolved, size, frozenset(sources))

    def input_items(self, response_id: str, limit: int) -> list[Json]:
        """Returns what the model read for a response, less whatever has been deleted since."""
        *earlier, last = self._chain(response_id, None)
        given = [*_items_of(earlier), *from_json(last.input)]
        referred = self._referred(given, limit)
        found = (referred.get(i["id"]) if i["type"] == "item_reference" else i for i in given)
        # A list is paged by id, so an item that was referred to twice is listed once.
        return list({item["id"]: {"status": "completed"} | item for item in found if item}.values())

    @property
    def _is_current(self) -> ColumnElement[bool]:
        return (responses.c.owner == self._owner) & (responses.c.expires > time.time())

    def _chain(self, response_id: str, param: str | None) -> Sequence[Any]:
        """Returns a turn after its ancestors, as far back as they are stored."""
        links = responses.c.id, responses.c.parent
        last = select(*links, literal(0).label("age")).where(responses.c.id == _clean(response_id))
        chain = last.where(self._is_current).cte(recursive=True)
        chain = chain.union_all(
            select(*links, chain.c.age + 1).where(responses.c.id == chain.c.parent)
        )
        query = select(*links, responses.c.input, responses.c.output)
        query = query.join(chain, chain.c.id == responses.c.id).order_by(-chain.c.age)
        if not (turns := self._store.read(query)):
            raise _not_found(response_id, param)
        return turns

    def _referred(self, items: Sequence[Json], limit: int) -> dict[str, Json]:
        """Returns the stored items that any of `items` refers to, by id."""
        wanted = {item["id"] for item in items if item["type"] == "item_reference"}
        found, size = dict[str, Json](), 0
        for text in self._texts_holding(wanted):
            size += len(text)
            _require_within(size, limit)
            stored = (each for each in from_json(text) if each["type"] != "item_reference")
            found |= {each["id"]: each for each in stored if each["id"] in wanted}
        return found

    def _texts_holding(self, item_ids: Collection[str]) -> Iterator[str]:
        for column, is_input in ((responses.c.input, True), (responses.c.output, False)):
            own = (each for each in item_ids if is_input_item(each) == is_input)
            if self._store.exists and (ids := {_clean(response_id_of(each)) for each in own}):
                query = select(column).where(self._is_current, responses.c.id.in_(ids))
                with self._store.transaction(writes=False) as connection:
                    yield from connection.scalars(query.execution_options(yield_per=16))

    def _lock(self, connection: Connection) -> int:
        """Makes the owner's writers take turns, and returns the bytes that it has stored."""
        dialect: Any = sqlite if connection.dialect.name == "sqlite" else postgresql
        first = dialect.insert(response_bytes).values(owner=self._owner, bytes=0)
        connection.execute(first.on_conflict_do_nothing())
        query = select(response_bytes.c.bytes).where(response_bytes.c.owner == self._owner)
        return int(connection.execute(query.with_for_update()).scalar_one())

    def _count(self, connection: Connection, change: int) -> None:
        own = response_bytes.update().where(response_bytes.c.owner == self._owner)
        connection.execute(own.values(bytes=response_bytes.c.bytes + change))

    def _remove(self, connection: Connection, which: ColumnElement[bool]) -> int:
        """Deletes a page of the owner's turns, and returns their bytes."""
        query = select(responses.c.id, responses.c.bytes).where(responses.c.owner == self._owner)
        page = connection.execute(query.where(which).limit(_PAGE_ROWS))
        sizes = {row.id: row.bytes for row in page}
        connection.execute(responses.delete().where(responses.c.id.in_(sizes)))
        self._count(connection, -sum(sizes.values()))
        return int(sum(sizes.values()))


def sweep_turns(store: Store) -> None:
    expired = select(responses.c.owner).where(responses.c.expires <= time.time())
    for row in store.read(expired.distinct()):
        Turns(store, row.owner).sweep()


def _items_of(turns: Sequence[Any]) -> Iterator[Json]:
    for turn in turns:
        yield from from_json(turn.input)
        yield from from_json(turn.output)


def _clean(response_id: str) -> str:
    """PostgreSQL refuses some characters, which no stored id has."""
    return response_id if response_id.isascii() and response_id.isprintable() else ""


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(
            f"with the stored items that it refers to, the conversation is larger than {limit} bytes, "
            "which is the limit (max_body_bytes); start a new one",
            "input",
            "conversation_too_large",
        )


def _not_found(name: str, param: str | None) -> ApiError:
    message = (
        f"{name!r:.80} is not stored; it has expired or been deleted, "
        "or was made with store: false or by another tenant"
    )
    return ApiError(404, message, "response_not_found", param)
