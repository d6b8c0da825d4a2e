"""The `/v1/files` and `/v1/batches` API. Files and jobs live in a database that gateways may share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mercury_serve.gateway.app import Api


def with_batch_api(api: "Api") -> "Api":
    """Adds the batch routes if they are enabled. The import is lazy, to spare a small device SQLAlchemy."""
    if api.catalogue.settings.batch_api:
        from mercury_serve.batch.service.routes import add_batch_routes

        add_batch_routes(api)
    return api
