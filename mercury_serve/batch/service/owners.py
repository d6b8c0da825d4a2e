"""Decides which of the store's files and jobs belong to a tenant.

Servers that share a store may give different tenants the same name, such as `default`. The store therefore
remembers each owner's keys and server. A tenant maps to the owner of that name that has one of its keys or,
failing that, to the one last served at this address. The second rule lets a key be rotated.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence

from sqlalchemy import select

from mercury_serve.batch.service.store import Store, owners, versions
from mercury_serve.protocol.access import Key, tenant_of

_NOBODY = "/"  # No tenant can have this name.


class Owners:
    """Maps API keys to owner ids. The methods block on the database."""

    def __init__(
        self, store: Store, address: str, tenants: Callable[[], Mapping[str, Sequence[Key]]]
    ) -> None:
        self._store, self._address, self._tenants = store, address, tenants
        self._known: dict[str, tuple[set[str], str]] = {}

    def of(self, key: Key | None, will_write: bool = False) -> str:
        if key is None:
            return ""
        if not (will_write or self._store.exists):
            return _NOBODY
        tenant = tenant_of(key)
        digests = {each.sha256 for each in self._tenants().get(tenant, [key])}
        if tenant not in self._known or self._known[tenant][0] != digests:
            self._known[tenant] = digests, self._claim(tenant, digests)
        return self._known[tenant][1]

    def served(self) -> dict[str, Sequence[Key | None]]:
        """Returns each owner that this server answers for, with its keys."""
        return {self.of(keys[0]): keys for keys in self._tenants().values()} or {"": [None]}

    def _claim(self, tenant: str, digests: set[str]) -> str:
        with self._store.transaction() as connection:
            connection.execute(select(versions).with_for_update())  # Gateways take turns.
            namesakes = connection.execute(select(owners).where(owners.c.tenant == tenant)).all()
            found = [row.id for row in namesakes if digests & set(row.digests)]
            found += [row.id for row in namesakes if row.address == self._address]
            # The first owner of a name has that name as its id, as all owners did in format version 1.
            owner: str = found[0] if found else uuid.uuid4().hex if namesakes else tenant
            connection.execute(owners.delete().where(owners.c.id == owner))
            here = owners.c.tenant == tenant, owners.c.address == self._address
            connection.execute(owners.update().where(*here).values(address=""))
            facts = {"tenant": tenant, "address": self._address, "digests": sorted(digests)}
            connection.execute(owners.insert().values(id=owner, **facts))
        return owner
