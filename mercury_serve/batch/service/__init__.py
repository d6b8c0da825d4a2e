"""The `/v1/files` and `/v1/batches` API. Files and jobs live in a database that gateways may share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mercury_serve.gateway.app import BatchService, Shared


def batch_service(gateway: "Shared") -> "BatchService":
    """The import is lazy, so that a server with no store never loads SQLAlchemy."""
    from mercury_serve.batch.service.routes import Batches

    return Batches(gateway)
