"""Who is calling."""

from collections.abc import Sequence

from starlette.requests import Request

from mercury_engines import MercuryError
from mercury_serve.config import Settings, read_keys
from mercury_serve.protocol.access import Key, digest, require_distinct
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.trail import current_trail
from mercury_serve.reloading import require_keys_stay


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self.by_name: dict[str, Key | None] = {}
        """Those who can own files and jobs. Where the service is open, that is nobody in particular."""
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
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        key = self._by_digest.get(digest(given.strip().encode("latin-1")))
        if key is None or scheme.lower() != "bearer":
            raise ApiError(
                401, "the API key is missing or wrong; send it as a Bearer token", "invalid_api_key"
            )
        current_trail().facts["key"] = key.name
        return key

    def _take(self, settings: Settings, from_file: Sequence[Key]) -> None:
        keys = [*settings.listed_keys(), *from_file]
        try:
            require_distinct(keys)
        except ValueError as error:
            raise MercuryError(f"with those of {settings.keys_file}, {error}") from None
        self._settings, self._from_file = settings, from_file
        self._by_digest = {key.sha256: key for key in keys}
        # The batch runner holds this dictionary, and must never find it empty.
        owners: dict[str, Key | None] = {key.name: key for key in keys} or {"": None}
        self.by_name.update(owners)
        for name in self.by_name.keys() - owners.keys():
            del self.by_name[name]
