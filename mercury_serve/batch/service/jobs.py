"""Batch jobs as their owners see them through the API. `lease.py` has the side that runs them."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, select

from mercury_serve.offline.rows import Json
from mercury_serve.protocol.errors import ApiError
from mercury_serve.store.database import Store
from mercury_serve.store.files import listing, page
from mercury_serve.store.tables import jobs

OPEN_STATUSES = ("validating", "in_progress", "finalizing", "cancelling")
_STAMPS = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


class Jobs:
    """Creates, reads, lists and cancels an owner's jobs. The methods block on the database."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def create(
        self,
        owner: str,
        key_name: str | None,
        models: Sequence[str],
        fields: Json,
        seconds: float,
        output_seconds: int | None,
    ) -> Json:
        job_id, now = f"batch_{uuid.uuid4().hex}", time.time()
        with self._store.transaction() as connection:
            connection.execute(
                jobs.insert().values(
                    id=job_id,
                    owner=owner,
                    key_name=key_name,
                    created=now,
                    expires=now + seconds,
                    status="validating",
                    models=list(models),
                    output_seconds=output_seconds,
                    fields=fields,
                )
            )
            return _as_openai(lock_job(connection, job_id))

    def get(self, owner: str, job_id: str) -> Json:
        query = select(jobs).where(jobs.c.id == job_id, jobs.c.owner == owner)
        if job_id.isprintable() and (found := self._store.read(query)):
            return _as_openai(found[0])
        raise ApiError(404, f"there is no batch {job_id[:80]!r}", "batch_not_found")

    def list(self, owner: str, after: str | None, limit: int) -> Json:
        query = select(jobs).where(jobs.c.owner == owner)
        found, has_more = page(self._store, jobs, owner, query, after, limit, newest_first=True)
        return listing([_as_openai(job) for job in found], has_more)

    def cancel(self, owner: str, job_id: str) -> Json:
        self.get(owner, job_id)
        with self._store.transaction() as connection:
            job = lock_job(connection, job_id)
            if job.status in ("validating", "in_progress"):
                set_status(connection, job, "cancelling")
            elif job.status not in ("cancelling", "cancelled"):
                message = f"a batch that is {job.status} cannot be cancelled"
                raise ApiError(409, message, "batch_ended")
            return _as_openai(lock_job(connection, job_id))


def lock_job(connection: Connection, job_id: str) -> Any:
    """Reads a job, and locks its row until the transaction ends."""
    return connection.execute(select(jobs).where(jobs.c.id == job_id).with_for_update()).one()


def update_job(connection: Connection, job_id: str, **values: Any) -> None:
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(**values))


def set_status(connection: Connection, job: Any, status: str, **fields: Any) -> None:
    """Sets a job's status and its timestamp. `job` must have been locked in this transaction."""
    fields = job.fields | fields | {f"{status}_at": int(time.time())}
    update_job(connection, job.id, status=status, fields=fields)


def _as_openai(job: Any) -> Json:
    return {
        "id": job.id,
        "object": "batch",
        "status": job.status,
        "created_at": int(job.created),
        "expires_at": int(job.expires),
        **dict.fromkeys(["errors", "output_file_id", "error_file_id"]),
        **{f"{status}_at": None for status in _STAMPS},
        **job.fields,
        "request_counts": {"total": job.total, "completed": job.completed, "failed": job.failed},
        "usage": {
            "input_tokens": job.input_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens},
            "output_tokens": job.output_tokens,
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
            "total_tokens": job.input_tokens + job.output_tokens,
        },
    }
