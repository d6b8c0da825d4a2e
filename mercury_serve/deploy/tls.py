"""TLS on the API's port: a context for `--lite`, and the same settings in HAProxy's words for Ray Serve."""

import ssl
from pathlib import Path

from mercury_engines import MercuryError
from mercury_serve.config import Settings
from mercury_serve.reloading import log_if_refused, watch

# By `ssl_cert_reqs`, which is Python's `ssl.VerifyMode`.
_VERIFY = ("none", "optional", "required")


def server_context(settings: Settings) -> ssl.SSLContext | None:
    """Returns None if the settings ask for no TLS. Raises if their files cannot be used."""
    if settings.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    _load_files(context, settings)
    return context


async def follow_renewals(context: ssl.SSLContext, settings: Settings) -> None:
    """Gives new connections a certificate as soon as it is renewed."""

    async def reload() -> None:
        with log_if_refused(str(settings.ssl_certfile)):
            server_context(settings)  # A failed load would leave the live context with no key.
            _load_files(context, settings)

    await watch(settings.ssl_certfile, reload)


def haproxy_bind_options(settings: Settings, folder: Path) -> str:
    """Returns what follows the address on HAProxy's `bind` line. HAProxy finds each file by a link's name."""
    if settings.ssl_certfile is None:
        return ""
    files = {
        "tls.pem": settings.ssl_certfile,
        "tls.pem.key": settings.ssl_keyfile,
        "ca.pem": settings.ssl_ca_certs,
    }
    for name, path in files.items():
        if path:
            (folder / name).symlink_to(path.expanduser().absolute())
    options = f"ssl crt {folder}/tls.pem alpn http/1.1 verify {_VERIFY[settings.ssl_cert_reqs]}"
    return options + (f" ca-file {folder}/ca.pem" if settings.ssl_ca_certs else "")


def _load_files(context: ssl.SSLContext, settings: Settings) -> None:
    def refuse_password() -> str:
        raise MercuryError("the TLS key is encrypted; store it without a password")

    paths = (settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs)
    certificate, key, authority = (path and path.expanduser() for path in paths)
    assert certificate is not None
    try:
        context.load_cert_chain(certificate, key, refuse_password)
        if authority:
            context.load_verify_locations(authority)
    except OSError as error:
        names = ", ".join(str(path) for path in paths if path)
        cause = error.strerror
        if isinstance(error, ssl.SSLError):
            cause = "they must be in PEM form, and the key must belong to the certificate"
        raise MercuryError(f"cannot use {names} for TLS: {cause}") from None
