"""Leases on batch jobs, which let exactly one gateway at a time work on a job in a shared store."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from sqlalchemy import Connection, func, select

from mercury_engines import MercuryError
from mercury_serve.batch.service.jobs import OPEN_STATUSES, lock_job, set_status, update_job
from mercury_serve.lanes import sharing_the_gil
from mercury_serve.offline.rows import Json, Outcome, Row, RowRequest, openai_row
from mercury_serve.protocol.errors import ApiError
from mercury_serve.readers import jsonl_objects, lines_of
from mercury_serve.store.database import Store, database_time
from mercury_serve.store.files import UploadStore
from mercury_serve.store.tables import jobs, rows

LEASE_SECONDS = 15.0
_PAGE_ROWS = 500
_SHOWN_REPEATS = 100
_EXPIRED = Outcome.of(
    ApiError(408, "the batch's completion window ended before this row was done", "batch_expired")
)


class LeaseLost(Exception):
    """Another gateway has taken the job."""


def take_jobs(store: Store, owners: Collection[str], models: Collection[str]) -> list["JobLease"]:
    """Leases the open jobs that no gateway holds, if this gateway can answer them or they only need ending."""
    with store.transaction(writes=False) as connection:
        free = jobs.c.status.in_(OPEN_STATUSES), jobs.c.held_until < database_time(connection)
        found = connection.execute(select(jobs).where(*free).order_by(jobs.c.created)).all()
    taken = []
    for job in found:
        can_answer = job.owner in owners and any(name in models for name in job.models)
        if can_answer or job.expires < time.time() or job.status == "cancelling":
            holder = uuid.uuid4().hex
            with store.transaction() as connection:
                claim = jobs.update().where(jobs.c.id == job.id, *free)
                hold = {"holder": holder, "held_until": database_time(connection) + LEASE_SECONDS}
                losses = job.losses + (job.holder is not None)
                if connection.execute(claim.values(**hold, losses=losses)).rowcount:
                    taken.append(JobLease(store, lock_job(connection, job.id), holder))
    return taken


class JobLease:
    """One gateway's access to a job. Every write checks the lease first, so a stalled holder can do no harm."""

    def __init__(self, store: Store, job: Any, holder: str) -> None:
        self.job = job
        """The job's database row, as it was last read."""
        self._store, self._uploads, self._holder = store, UploadStore(store), holder
        self._own = rows.c.job == job.id

    @sharing_the_gil()
    def stage(self, max_row_length: int) -> None:
        """Copies the input's rows into the store. A file that cannot be used fails the job."""
        with self._leased() as connection:
            connection.execute(rows.delete().where(self._own))
        try:
            total, failed = self._copy_rows(max_row_length)
            errors = (
                self._repeated_ids() if total else [_error("empty_file", "the file has no rows")]
            )
        except MercuryError as error:
            errors = [_error("invalid_file", str(error))]
        except ApiError as error:
            if error.status != 404:
                raise
            errors = [_error(error.code, error.message)]
        with self._leased() as connection:
            if errors:
                connection.execute(rows.delete().where(self._own))
                set_status(
                    connection, self.job, "failed", errors={"object": "list", "data": errors}
                )
            else:
                update_job(connection, self.job.id, total=total, failed=failed, is_staged=True)
                if self.job.status == "validating":
                    set_status(connection, self.job, "in_progress")

    def missing(self, after: str, limit: int) -> list[tuple[str, int, RowRequest]]:
        """Returns the next unanswered rows in the order of work, each as its sort key, line and request."""
        with self._store.transaction(writes=False) as connection:
            query = select(rows).where(self._own, rows.c.place > after, rows.c.outcome.is_(None))
            found = connection.execute(query.order_by(rows.c.place).limit(limit))
            return [(row.place, row.line, RowRequest(*json.loads(row.request))) for row in found]

    def record(self, outcomes: Mapping[int, Outcome], losses: int = 0) -> None:
        """Stores outcomes by line, renews the lease and reloads the job. Any progress resets its `losses`."""
        with self._leased() as connection:
            counts: Counter[str] = Counter()
            for line, outcome in outcomes.items():
                unanswered = self._own, rows.c.line == line, rows.c.outcome.is_(None)
                update = rows.update().values(outcome=outcome.encode(), request=None)
                if connection.execute(update.where(*unanswered)).rowcount:
                    counts.update(_counts(outcome))
            if counts:
                sums = {name: jobs.c[name] + count for name, count in counts.items()}
                update_job(connection, self.job.id, **sums, losses=losses)

    @sharing_the_gil()
    def finish(self) -> None:
        """Writes the output and error files. They appear together with the final status, or not at all."""
        with self._leased() as connection:
            if self.job.status == "in_progress":
                set_status(connection, self.job, "finalizing")
        job = self.job
        unanswered = job.total - job.completed - job.failed
        if job.status == "cancelling":
            status = "cancelled"
        else:
            status = "expired" if unanswered or not job.is_staged else "completed"
        written = {}
        for name, failed in (("output", False), ("error", True)):
            lines = self._lines(failed, status == "expired")
            if job.is_staged and (first := next(lines, None)):
                written[name] = self._uploads.write(
                    job.owner, f"{job.id}_{name}.jsonl", "batch_output", chain([first], lines)
                )
        with self._leased() as connection:
            for file_id, size in written.values():
                self._uploads.publish(connection, file_id, size, job.output_seconds)
            file_ids = {f"{name}_file_id": file[0] for name, file in written.items()}
            set_status(connection, self.job, status, **file_ids)
            if status == "expired":
                update_job(connection, job.id, failed=job.failed + unanswered)
            connection.execute(rows.delete().where(self._own))

    def release(self, pause_seconds: float = 0.0) -> None:
        """Gives the job up. No gateway may lease it for `pause_seconds`."""
        with self._store.transaction() as connection:
            ours = jobs.c.id == self.job.id, jobs.c.holder == self._holder
            until = database_time(connection) + pause_seconds
            connection.execute(jobs.update().where(*ours).values(holder=None, held_until=until))

    @contextmanager
    def _leased(self) -> Iterator[Connection]:
        """Opens a transaction that checks the lease at its start and renews it at its end."""
        with self._store.transaction() as connection:
            self.job = lock_job(connection, self.job.id)
            if self.job.holder != self._holder:
                raise LeaseLost
            yield connection
            until = database_time(connection) + LEASE_SECONDS
            update_job(connection, self.job.id, held_until=until)
            self.job = lock_job(connection, self.job.id)

    def _copy_rows(self, max_row_length: int) -> tuple[int, int]:
        file = self._uploads.get(self.job.owner, self.job.fields["input_file_id"])
        objects = jsonl_objects(
            lines_of(self._uploads.open(file["id"], file["bytes"]), max_row_length)
        )
        staged = (self._stored(openai_row(*line, self.job.fields["endpoint"])) for line in objects)
        total = failed = 0
        while part := list(islice(staged, _PAGE_ROWS)):
            with self._leased() as connection:
                connection.execute(rows.insert(), part)
            total += len(part)
            failed += sum(row["outcome"] is not None for row in part)
        return total, failed

    def _stored(self, row: Row) -> Json:
        stored = {"job": self.job.id, "line": row.line, "custom_id": row.id}
        if isinstance(row.request, ApiError):
            outcome = Outcome.of(row.request).encode()
            return stored | {"place": "", "request": None, "outcome": outcome}
        place = f"{row.request.prefix_key()}{row.line:010}"
        return stored | {"place": place, "request": json.dumps(row.request), "outcome": None}

    def _repeated_ids(self) -> list[Json]:
        first, last = func.min(rows.c.line), func.max(rows.c.line)
        ids = select(rows.c.custom_id, first, last).where(self._own, rows.c.custom_id.is_not(None))
        query = ids.group_by(rows.c.custom_id).having(func.count() > 1).order_by(first)
        errors = []
        for name, earlier, later in self._store.read(query.limit(_SHOWN_REPEATS)):
            message = f"custom_id {name!r:.80} is also on line {earlier}"
            errors.append(_error("duplicate_custom_id", message, later, "custom_id"))
        return errors

    def _lines(self, failed: bool, has_expired: bool) -> Iterator[bytes]:
        after, columns = 0, (rows.c.line, rows.c.custom_id, rows.c.outcome)
        while True:
            with self._leased() as connection:
                query = select(*columns).where(self._own, rows.c.line > after)
                part = connection.execute(query.order_by(rows.c.line).limit(_PAGE_ROWS)).all()
            for line, custom_id, encoded in part:
                outcome = Outcome.decode(encoded) if encoded else _EXPIRED if has_expired else None
                if outcome and outcome.failed == failed:
                    yield json.dumps(outcome.as_openai(custom_id, line)).encode() + b"\n"
            if len(part) < _PAGE_ROWS:
                return
            after = part[-1].line


def _counts(outcome: Outcome) -> dict[str, int]:
    if outcome.failed:
        return {"failed": 1}
    usage = outcome.usage
    return {
        "completed": 1,
        "input_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "output_tokens": usage["completion_tokens"],
        "reasoning_tokens": usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0),
    }


def _error(code: str, message: str, line: int | None = None, param: str | None = None) -> Json:
    return {"code": code, "message": message, "line": line, "param": param}
