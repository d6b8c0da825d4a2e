"""Creates the store's tables, or brings those of an earlier release up to date in one transaction."""

import json
from collections import Counter
from typing import Any

from sqlalchemy import Column, Connection, func, inspect, select
from sqlalchemy.schema import CreateColumn

from mercury_engines import MercuryError
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.items import as_item
from mercury_serve.store.response_rows import as_row, response_id_of
from mercury_serve.store.tables import (
    FORMAT_VERSION,
    jobs,
    metadata,
    owners,
    response_bytes,
    responses,
    versions,
)

_CREATION_LOCK = 0x6D657263


def is_current(connection: Connection) -> bool:
    has_version = inspect(connection).has_table(versions.name)
    return has_version and connection.scalar(select(versions.c.format_version)) == FORMAT_VERSION


def migrate(connection: Connection) -> None:
    if connection.dialect.name == "postgresql":
        # Gateways start together, and only one may change the tables.
        connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK)))
    versions.create(connection, checkfirst=True)
    found = connection.scalar(select(versions.c.format_version))
    if found == FORMAT_VERSION:
        return
    if found not in (None, 1, 2):
        raise MercuryError(
            f"batch_store has format version {found}, "
            f"and this release reads version {FORMAT_VERSION}; upgrade mercury-serve"
        )
    has_whole_conversations = inspect(connection).has_table(responses.name)
    metadata.create_all(connection)
    if found == 1:
        _add_columns(connection, jobs.c.key_name, jobs.c.losses)
    if found == 2:
        _rename(connection, "address", owners.c.deployment)
        connection.execute(owners.update().values(deployment=""))
    if has_whole_conversations:
        _store_each_turn_once(connection)
    connection.execute(versions.delete())
    connection.execute(versions.insert().values(format_version=FORMAT_VERSION))


def _add_columns(connection: Connection, *columns: Column[Any]) -> None:
    for column in columns:
        definition = CreateColumn(column).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE {column.table.name} ADD COLUMN {definition}")


def _rename(connection: Connection, old: str, column: Column[Any]) -> None:
    table = column.table.name
    connection.exec_driver_sql(f"ALTER TABLE {table} RENAME COLUMN {old} TO {column.name}")


def _store_each_turn_once(connection: Connection) -> None:
    """In version 2, a row held its response and a copy of every item that the model had read."""
    column = responses.c
    _rename(connection, "content", column.details)
    _add_columns(connection, column.parent, column.bytes, column.input, column.output)
    listed = connection.execute(select(column.id, column.owner, column.expires)).all()

    def read(response_id: str) -> Any:
        query = select(column.details).where(column.id == response_id)
        return json.loads(connection.execute(query).scalar_one())

    lengths, outputs = {}, dict[tuple[str, str], int]()
    for response_id, owner, _ in listed:
        given, response = read(response_id)
        lengths[response_id] = len(given) + len(response["output"])
        outputs |= {(owner, item["id"]): hash(json.dumps(item)) for item in response["output"]}

    def stored(owner: str, item: Json) -> Json:
        is_copy = outputs.get((owner, str(item.get("id")))) == hash(json.dumps(item))
        return {"type": "item_reference", "id": item["id"]} if is_copy else as_item(item)

    sizes, sources = Counter[str](), {}
    for response_id, owner, _ in listed:
        given, response = read(response_id)
        # If the turn before it is gone, this turn's copy is the only one, and stays.
        parent = response["previous_response_id"]
        parent = parent if parent in lengths else None
        items = [stored(owner, item) for item in given[lengths.get(parent, 0) :]]
        row = as_row(items, response, parent)
        connection.execute(responses.update().where(column.id == response_id).values(row))
        sizes[owner] += row["bytes"]
        referred = {response_id_of(i["id"]) for i in items if i["type"] == "item_reference"}
        sources[response_id] = referred | ({parent} if parent else set())
    for owner, size in sizes.items():
        connection.execute(response_bytes.insert().values(owner=owner, bytes=size))

    # A turn now lasts as long as the last of those that build on it.
    seen: set[str] = set()
    for response_id, _, expires in sorted(listed, key=lambda row: -row.expires):
        needed = {response_id}
        while needed := needed - seen:
            seen |= needed
            connection.execute(
                responses.update().where(column.id.in_(needed)).values(expires=expires)
            )
            needed = {source for each in needed for source in sources[each]}
