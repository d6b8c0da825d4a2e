"""Identifies a caller by the API key in its Bearer token, or in the header `x-api-key`."""

import hmac
from collections.abc import Mapping, Sequence

from starlette.requests import Request

from mercury_engines import MercuryError
from mercury_serve.config import Settings, read_keys
from mercury_serve.protocol.access import Key, by_tenant, digest, require_distinct, tenant_of
from mercury_serve.protocol.context import current_context
from mercury_serve.protocol.errors import ApiError
from mercury_serve.reloading import require_keys_stay


class Authenticator:
    """Holds the keys from the settings and from `keys_file`. Either may change while the gateway runs."""

    def __init__(self, settings: Settings) -> None:
        self.tenants: Mapping[str, Sequence[Key]] = {}
        """Each tenant's keys. The mapping is replaced whole, and is empty if the service needs no key."""
        self._settings = settings
        self.reread_file()

    def load(self, settings: Settings) -> None:
        require_keys_stay(self._settings, settings)
        self._install(settings, self._from_file)

    def reread_file(self) -> None:
        path = self._settings.keys_file
        self._install(self._settings, read_keys(path) if path else [])

    def caller(self, request: Request) -> Key | None:
        """Returns the caller's key, or raises a 401. Returns None if the service needs no key."""
        if not self._by_digest:
            return None
        if (key := self.find(request)) is None:
            message = "the API key is missing or wrong; send it as a Bearer token, or as x-api-key"
            raise ApiError(401, message, "invalid_api_key")
        current_context().facts.update(key=key.name, tenant=tenant_of(key))
        return key

    def find(self, request: Request) -> Key | None:
        given = request.headers.get("x-api-key", "").strip().encode("latin-1")
        found = self._by_digest.get(_bearer_digest(request))
        return found or (self._by_digest.get(digest(given)) if given else None)

    def is_operator(self, request: Request) -> bool:
        """Whether the caller may read every tenant's metrics."""
        secret = self._settings.metrics_key
        wanted = secret and digest(secret.get_secret_value().encode())
        has_secret = bool(wanted and hmac.compare_digest(wanted, _bearer_digest(request)))
        return has_secret or not self._by_digest

    def _install(self, settings: Settings, from_file: Sequence[Key]) -> None:
        keys = [*settings.listed_keys(), *from_file]
        try:
            require_distinct(keys)
        except ValueError as error:
            raise MercuryError(f"with those of {settings.keys_file}, {error}") from None
        self._settings, self._from_file = settings, from_file
        self.tenants = by_tenant(keys)
        self._by_digest = {key.sha256: key for group in self.tenants.values() for key in group}


def _bearer_digest(request: Request) -> str:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return digest(given.strip().encode("latin-1")) if scheme.lower() == "bearer" else ""
