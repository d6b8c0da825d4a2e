"""Who is calling."""

import hashlib

from starlette.requests import Request

from mercury_serve.config import Settings
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError


def digest(secret: bytes) -> str:
    """Keys are long and random, so a fast hash gives nothing away."""
    return hashlib.sha256(secret).hexdigest()


class Keyring:
    def __init__(self, settings: Settings) -> None:
        keys = list(settings.keys or ())
        if settings.api_key is not None:
            secret = settings.api_key.get_secret_value().encode()
            keys.append(Key(name="default", sha256=digest(secret)))
        self._by_digest = {key.sha256: key for key in keys}
        self.by_name: dict[str, Key | None] = {key.name: key for key in keys} or {"": None}
        """Those who can own files and jobs. Where the service is open, that is nobody in particular."""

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
        request.state.key = key  # So that a refusal is counted under its name.
        return key
