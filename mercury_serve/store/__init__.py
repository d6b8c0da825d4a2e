"""The database of files, batch jobs and stored responses, which gateways may share."""

from typing import TYPE_CHECKING

from mercury_serve.config import Settings

if TYPE_CHECKING:
    from mercury_serve.store.database import Store


def open_store(settings: Settings) -> "Store | None":
    """Returns None if nothing is to be stored, which spares a small device SQLAlchemy."""
    if not (settings.batch_api or settings.response_store_seconds):
        return None
    from mercury_serve.store.database import Store

    return Store(settings.batch_store_url)
