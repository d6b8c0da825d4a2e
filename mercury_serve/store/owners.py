"""Decides which of the store's files and jobs belong to a tenant.

Deployments that share a store may give different tenants the same name, such as `default`. A tenant therefore
maps to an owner of its name only with proof: a key in common, or the same `deployment_id`, which lets all of
its keys be replaced. A running gateway also knows whose keys it has just replaced.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence

from sqlalchemy import select

from mercury_serve.protocol.access import Key, digest, tenant_of
from mercury_serve.store.database import Store
from mercury_serve.store.tables import owners, versions

_NOBODY = "/"  # No tenant can have this name.


class Owners:
    """Maps API keys to owner ids. The methods block on the database."""

    def __init__(
        self, store: Store, deployment: str, tenants: Callable[[], Mapping[str, Sequence[Key]]]
    ) -> None:
        self._store, self._deployment, self._tenants = store, deployment, tenants
        self._known: dict[str, tuple[set[str], str]] = {}

    def of(self, key: Key | None, will_write: bool = False) -> str:
        if key is None:
            return digest(self._deployment.encode()) if self._deployment else ""
        if not (will_write or self._store.exists):
            return _NOBODY
        tenant = tenant_of(key)
        digests = {each.sha256 for each in self._tenants().get(tenant, [key])}
        if tenant not in self._known or self._known[tenant][0] != digests:
            self._known[tenant] = digests, self._claim(tenant, digests)
        return self._known[tenant][1]

    def served(self) -> dict[str, Sequence[Key | None]]:
        """Returns each owner that this server answers for, with its keys."""
        with_keys = {self.of(keys[0]): keys for keys in self._tenants().values()}
        return {**with_keys} or {self.of(None): [None]}

    def _claim(self, tenant: str, digests: set[str]) -> str:
        with self._store.transaction() as connection:
            connection.execute(select(versions).with_for_update())  # Gateways take turns.
            namesakes = connection.execute(select(owners).where(owners.c.tenant == tenant)).all()
            found = [self._known[tenant][1]] if tenant in self._known else []
            found += [r.id for r in namesakes if r.deployment and r.deployment == self._deployment]
            found += [row.id for row in namesakes if digests & set(row.digests)]
            # The first owner of a name has that name as its id, as all owners did in format version 1.
            owner: str = found[0] if found else uuid.uuid4().hex if namesakes else tenant
            connection.execute(owners.delete().where(owners.c.id == owner))
            facts = {"tenant": tenant, "deployment": self._deployment, "digests": sorted(digests)}
            connection.execute(owners.insert().values(id=owner, **facts))
        return owner
