"""Runs the store's jobs on the serving replicas, in the gaps between live requests."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from mercury_serve.batch.rows import Json, Outcome, RowRequest
from mercury_serve.batch.runner import Allowance, answer, parsed, run_rows
from mercury_serve.batch.service.lease import LEASE_SECONDS, JobLease, LeaseLost, take_jobs
from mercury_serve.batch.service.owners import Owners
from mercury_serve.batch.service.store import Store
from mercury_serve.batch.service.uploads import UploadStore
from mercury_serve.gateway.models import Models, ServedModel
from mercury_serve.gateway.rate_limiter import Account, RateLimiter, Rates
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError, unknown_model
from mercury_serve.protocol.replica import BatchShare, ReplicaRequest
from mercury_serve.protocol.requests import GenerationRequest

logger = logging.getLogger(__name__)

_LOOK_SECONDS, _SWEEP_SECONDS, _COUNT_SECONDS = 2.0, 600.0, 10.0
_IDLE_RECORD_SECONDS = 1.0
# So many times a row waits for the fleet to come back. It may be what kills it.
_LOST_REPLICAS = 10
_AHEAD = 0.2  # Of its window: how early a job aims to be done.
_SUSPECT_LOSSES = 2
_FATAL = Outcome.of(
    ApiError(500, "the server stopped several times while it held this row", "request_quarantined")
)


class BatchScheduler:
    def __init__(
        self,
        store: Store,
        models: Models,
        owners: Owners,
        rate_limiter: RateLimiter,
        count_row: Callable[[Key | None, str, Json], None],
    ) -> None:
        self._store, self._models, self._owners = store, models, owners
        self._rate_limiter, self._count_row = rate_limiter, count_row
        self._keys: Mapping[str, Sequence[Key | None]] = {}
        """By owner."""
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._woken = asyncio.Event()
        self._working: set[asyncio.Task[None]] = set()
        self._slots = 1

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Until it is cancelled, which lets go of its jobs."""
        counting, swept = asyncio.create_task(self._count_slots()), -_SWEEP_SECONDS
        try:
            while True:
                self._woken.clear()
                try:
                    if self._store.exists:
                        self._keys = await asyncio.to_thread(self._owners.served)
                        for lease in await asyncio.to_thread(
                            take_jobs, self._store, self._keys, self._models.names()
                        ):
                            self._working.add(task := asyncio.create_task(self._work_on(lease)))
                            task.add_done_callback(self._working.discard)
                        if time.monotonic() - swept > _SWEEP_SECONDS:
                            swept = time.monotonic()
                            await asyncio.to_thread(UploadStore(self._store).sweep)
                except Exception as error:
                    logger.warning("Batch jobs are waiting: %s", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_SECONDS):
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
                with suppress(Exception):  # The last count will do.
                    self._slots = max([await _slots_of(model) for model in self._models.values()])

    async def _work_on(self, lease: JobLease) -> None:
        try:
            if lease.job.status == "validating" and lease.job.expires > time.time():
                longest_row = next(iter(self._models.values())).settings.max_body_bytes
                await asyncio.to_thread(lease.stage, longest_row)
            if lease.job.status == "in_progress":
                if lease.job.losses >= _SUSPECT_LOSSES:
                    await self._answer_alone(lease)
                await self._answer_rows(lease)
            if lease.job.status != "failed":
                await asyncio.to_thread(lease.finish)
        except LeaseLost:
            pass
        except asyncio.CancelledError:
            with suppress(ApiError):
                await asyncio.to_thread(lease.release)
            raise
        except Exception as error:
            # As on a full disk. The job is taken up again after a pause.
            logger.warning("Batch %s is put off: %s", lease.job.id, error)
            with suppress(ApiError):
                await asyncio.to_thread(lease.release, LEASE_SECONDS)

    async def _answer_alone(self, lease: JobLease) -> None:
        """Gateways keep dying with this job. Its rows in flight go one by one, so that one can be blamed."""
        is_to_blame = lease.job.losses > _SUSPECT_LOSSES
        for _, line, request in await asyncio.to_thread(lease.missing, "", self._slots):
            if not _is_open(lease):
                return
            outcome = _FATAL
            if not is_to_blame:
                task = asyncio.create_task(self._answer(lease, request, 1))
                try:
                    while not (await asyncio.wait([task], timeout=_IDLE_RECORD_SECONDS))[0]:
                        await asyncio.to_thread(lease.record, {})
                        if not _is_open(lease):
                            return
                    outcome = task.result()
                finally:
                    task.cancel()
            await asyncio.to_thread(lease.record, {line: outcome}, _SUSPECT_LOSSES)
            is_to_blame = False

    async def _answer_rows(self, lease: JobLease) -> None:
        recorded = 0.0

        def width() -> int:
            if not _is_open(lease):
                return 0
            self._key_of(lease)
            return max(1, self._slots // max(1, len(self._working)))

        async def missing() -> AsyncIterator[tuple[int, RowRequest]]:
            after = ""
            while page := await asyncio.to_thread(lease.missing, after, 2 * width()):
                after = page[-1][0]
                for _, line, request in page:
                    yield line, request

        async def answer_row(row: tuple[int, RowRequest]) -> tuple[int, Outcome]:
            return row[0], await self._answer(lease, row[1], width() or 1)

        async def record(finished: list[tuple[int, Outcome]]) -> None:
            nonlocal recorded
            if finished or time.monotonic() - recorded >= _IDLE_RECORD_SECONDS:
                await asyncio.to_thread(lease.record, dict(finished))
                recorded = time.monotonic()

        await run_rows(missing(), answer_row, width, record)

    def _key_of(self, lease: JobLease) -> Key | None:
        """The key that made the job or, if that is gone, another of its tenant's."""
        if not (keys := self._keys.get(lease.job.owner)):
            raise LookupError("its key was withdrawn")
        return next((key for key in keys if key and key.name == lease.job.key_name), keys[0])

    async def _answer(self, lease: JobLease, row: RowRequest, width: int) -> Outcome:
        job, key = lease.job, self._key_of(lease)
        left = job.total - job.completed - job.failed
        due = job.expires - _AHEAD * (job.expires - job.created)

        def choose() -> tuple[GenerationRequest, ServedModel]:
            request = parsed(row)
            model = self._models.find(request.model)
            is_inherited = key and key.name != job.key_name
            if (
                model is None
                or (key and not key.may_use(request.model))
                or (is_inherited and request.model not in job.models)
            ):
                raise unknown_model(request.model, list(filter(self._models.find, job.models)))
            return request, model

        def in_background(part: ReplicaRequest) -> ReplicaRequest:
            return replace(
                part, background=BatchShare(max(1.0, left / width), due), deadline_seconds=None
            )

        account = Account(self._rate_limiter, Rates.of(key, for_batches=True))
        allowance = Allowance(account, self._turns[job.owner])
        outcome = await answer(choose, key, in_background, allowance, outages=_LOST_REPLICAS)
        self._count_row(key, "failed" if outcome.failed else "completed", outcome.usage)
        return outcome


def _is_open(lease: JobLease) -> bool:
    return bool(lease.job.status == "in_progress" and time.time() < lease.job.expires)


async def _slots_of(model: ServedModel) -> int:
    """A batch's worth of rows for each replica."""
    return model.settings.max_sequences * max(1, len(await model.client.stats()))
