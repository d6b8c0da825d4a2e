"""Uploaded files and their jobs, in a database that gateways may share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mercury_serve.gateway.app import Api


def with_batch_api(api: "Api") -> "Api":
    """Adds the routes unless they are turned off, which spares a small device the database's library."""
    if api.catalogue.settings.batch_api:
        from mercury_serve.batch.service.routes import add_batch_routes

        add_batch_routes(api)
    return api
