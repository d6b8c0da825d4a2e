"""Runs the store's jobs on the serving replicas, in the gaps between live requests."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mercury_serve.batch.service.lease import LEASE_SECONDS, JobLease, LeaseLost, take_jobs
from mercury_serve.gateway.app import Shared
from mercury_serve.gateway.core.handler import Handler
from mercury_serve.gateway.core.models import ServedModel
from mercury_serve.gateway.core.rate_limiter import Account, Rates
from mercury_serve.offline.rows import Outcome, RowRequest
from mercury_serve.offline.runner import TenantQuota, answer, parse_request, run_rows
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError, unknown_model
from mercury_serve.protocol.objectives import Objectives
from mercury_serve.protocol.replica import BatchShare, ReplicaRequest
from mercury_serve.store.database import off_loop
from mercury_serve.store.files import UploadStore

logger = logging.getLogger(__name__)

_POLL_SECONDS, _SWEEP_SECONDS, _COUNT_SECONDS = 2.0, 600.0, 10.0
_IDLE_RECORD_SECONDS = 1.0
_MAX_OUTAGES = 10  # A row waits out only this many, because it may be what kills the replicas.
_WINDOW_MARGIN = 0.2  # A job aims to finish with this fraction of its completion window to spare.
_SUSPECT_LOSSES = 2  # After losing this many gateways in a row, a job runs its rows one at a time.
_QUARANTINED = Outcome.of(
    ApiError(500, "the server stopped several times while it held this row", "request_quarantined")
)


class BatchScheduler:
    """Leases jobs for one gateway, and sends their rows to the replicas as background requests."""

    def __init__(self, gateway: Shared) -> None:
        self._store, self._owners = gateway.store, gateway.owners
        self._models = gateway.catalogue.models
        self._rate_limiter, self._count_row = gateway.rate_limiter, gateway.metrics.charged
        self._keys: Mapping[str, Sequence[Key | None]] = {}
        """Each owner's API keys."""
        self._quota_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._woken = asyncio.Event()
        self._working: set[asyncio.Task[None]] = set()
        self._slots = 1

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Polls the store for jobs until it is cancelled, and then releases its leases."""
        counting, swept = asyncio.create_task(self._count_slots()), -_SWEEP_SECONDS
        try:
            while True:
                self._woken.clear()
                try:
                    if self._store.exists:
                        self._keys = await off_loop(self._owners.served)
                        names = self._models.names()
                        leases = await off_loop(take_jobs, self._store, self._keys, names)
                        for lease in leases:
                            self._working.add(task := asyncio.create_task(self._work_on(lease)))
                            task.add_done_callback(self._working.discard)
                        if time.monotonic() - swept > _SWEEP_SECONDS:
                            swept = time.monotonic()
                            await off_loop(UploadStore(self._store).sweep)
                except Exception as error:
                    logger.warning("Batch jobs are waiting: %s", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._woken.wait()
        finally:
            for task in (tasks := [counting, *self._working]):
                task.cancel()
            await asyncio.wait(tasks)

    async def _count_slots(self) -> None:
        self._slots = max(model.settings.max_sequences for model in self._models.values())
        while True:
            await asyncio.sleep(_COUNT_SECONDS)
            if self._working:
                with suppress(Exception):  # On failure, the last count stays in use.
                    self._slots = max([await _slots_of(model) for model in self._models.values()])

    async def _work_on(self, lease: JobLease) -> None:
        try:
            if lease.job.status == "validating" and lease.job.expires > time.time():
                max_row_length = next(iter(self._models.values())).settings.max_body_bytes
                await off_loop(lease.stage, max_row_length)
            if lease.job.status == "in_progress":
                if lease.job.losses >= _SUSPECT_LOSSES:
                    await self._answer_alone(lease)
                await self._answer_rows(lease)
            if lease.job.status != "failed":
                await off_loop(lease.finish)
        except LeaseLost:
            pass
        except asyncio.CancelledError:
            with suppress(ApiError):
                await off_loop(lease.release)
            raise
        except Exception as error:
            # The disk may be full, for example. The job is leased again after a pause.
            logger.warning("Batch %s is put off: %s", lease.job.id, error)
            with suppress(ApiError):
                await off_loop(lease.release, LEASE_SECONDS)

    async def _answer_alone(self, lease: JobLease) -> None:
        """Runs the next rows one at a time, to find the row that keeps killing this job's gateways."""
        is_to_blame = lease.job.losses > _SUSPECT_LOSSES
        for _, line, request in await off_loop(lease.missing, "", self._slots):
            if not _is_open(lease):
                return
            outcome = _QUARANTINED
            if not is_to_blame:
                task = asyncio.create_task(self._answer(lease, request, 1))
                try:
                    while not (await asyncio.wait([task], timeout=_IDLE_RECORD_SECONDS))[0]:
                        await off_loop(lease.record, {})
                        if not _is_open(lease):
                            return
                    outcome = task.result()
                finally:
                    task.cancel()
            await off_loop(lease.record, {line: outcome}, _SUSPECT_LOSSES)
            is_to_blame = False

    async def _answer_rows(self, lease: JobLease) -> None:
        recorded = 0.0

        def max_running() -> int:
            if not _is_open(lease):
                return 0
            self._key_of(lease)  # This raises if the owner's keys have been withdrawn.
            return max(1, self._slots // max(1, len(self._working)))

        async def missing() -> AsyncIterator[tuple[int, RowRequest]]:
            after = ""
            while page := await off_loop(lease.missing, after, 2 * max_running()):
                after = page[-1][0]
                for _, line, request in page:
                    yield line, request

        async def answer_row(row: tuple[int, RowRequest]) -> tuple[int, Outcome]:
            return row[0], await self._answer(lease, row[1], max_running() or 1)

        async def record(finished: list[tuple[int, Outcome]]) -> None:
            nonlocal recorded
            if finished or time.monotonic() - recorded >= _IDLE_RECORD_SECONDS:
                await off_loop(lease.record, dict(finished))
                recorded = time.monotonic()

        await run_rows(missing(), answer_row, max_running, record)

    def _key_of(self, lease: JobLease) -> Key | None:
        """Returns the key that created the job or, if that key is gone, another of the same tenant."""
        if not (keys := self._keys.get(lease.job.owner)):
            raise LookupError("its key was withdrawn")
        return next((key for key in keys if key and key.name == lease.job.key_name), keys[0])

    async def _answer(self, lease: JobLease, row: RowRequest, max_running: int) -> Outcome:
        job, key = lease.job, self._key_of(lease)
        left = job.total - job.completed - job.failed
        due = job.expires - _WINDOW_MARGIN * (job.expires - job.created)

        def resolve() -> tuple[Handler[Any], ServedModel]:
            handler = parse_request(row)
            model = self._models.find(name := handler.body.model)
            is_inherited = key and key.name != job.key_name
            if (
                model is None
                or not model.is_open_to(key)
                or (is_inherited and name not in job.models)
            ):
                raise unknown_model(name, list(filter(self._models.find, job.models)))
            return handler, model

        def in_background(request: ReplicaRequest) -> ReplicaRequest:
            share = BatchShare(max(1.0, left / max_running), due)
            return replace(request, background=share, objectives=Objectives())

        account = Account(self._rate_limiter, Rates.of(key, for_batches=True))
        quota = TenantQuota(account, self._quota_locks[job.owner])
        outcome = await answer(resolve, key, in_background, quota, outages=_MAX_OUTAGES)
        self._count_row(key, "failed" if outcome.failed else "completed", outcome.usage)
        return outcome


def _is_open(lease: JobLease) -> bool:
    return bool(lease.job.status == "in_progress" and time.time() < lease.job.expires)


async def _slots_of(model: ServedModel) -> int:
    """Returns how many rows to keep in flight: a full batch for each replica."""
    return model.settings.max_sequences * max(1, len(await model.client.stats()))
