"""Who is calling."""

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
    def __init__(self, settings: Settings) -> None:
        self.tenants: Mapping[str, Sequence[Key]] = {}
        """Each one's keys. It is replaced whole, and is empty where the service is open."""
        self._settings = settings
        self.reread_file()

    def load(self, settings: Settings) -> None:
        require_keys_stay(self._settings, settings)
        self._take(settings, self._from_file)

    def reread_file(self) -> None:
        path = self._settings.keys_file
        self._take(self._settings, read_keys(path) if path else [])

    def caller(self, request: Request) -> Key | None:
        """None where the service is open."""
        if not self._by_digest:
            return None
        if (key := self.find(request)) is None:
            raise ApiError(
                401, "the API key is missing or wrong; send it as a Bearer token", "invalid_api_key"
            )
        current_context().facts.update(key=key.name, tenant=tenant_of(key))
        return key

    def find(self, request: Request) -> Key | None:
        return self._by_digest.get(_presented(request))

    def is_operator(self, request: Request) -> bool:
        """Whether it may read every tenant's metrics."""
        secret = self._settings.metrics_key
        wanted = secret and digest(secret.get_secret_value().encode())
        return not self._by_digest or bool(
            wanted and hmac.compare_digest(wanted, _presented(request))
        )

    def _take(self, settings: Settings, from_file: Sequence[Key]) -> None:
        keys = [*settings.listed_keys(), *from_file]
        try:
            require_distinct(keys)
        except ValueError as error:
            raise MercuryError(f"with those of {settings.keys_file}, {error}") from None
        self._settings, self._from_file = settings, from_file
        self.tenants = by_tenant(keys)
        self._by_digest = {key.sha256: key for own in self.tenants.values() for key in own}


def _presented(request: Request) -> str:
    """The digest of its Bearer token."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return digest(given.strip().encode("latin-1")) if scheme.lower() == "bearer" else ""
