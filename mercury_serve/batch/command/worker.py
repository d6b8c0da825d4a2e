"""The batch worker, which answers shards of a job's rows, and `--lite`'s way to run one in this process."""

import asyncio
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.hooks import HIGH
from mercury_engines.sampling import RUNGS, clamp_rung, is_below
from mercury_serve.batch.command.coordinator import Assignment, Coordinator, FinishedRow, Status
from mercury_serve.batch.rows import Json, RowRequest
from mercury_serve.batch.runner import answer, parse_request, run_rows
from mercury_serve.config import Settings
from mercury_serve.gateway.models import ServedModel
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.requests import GenerationRequest
from mercury_serve.text.model_text import ModelText

CallCoordinator = Callable[..., Awaitable[Any]]
"""Calls a method of `Coordinator`, given its name and its arguments."""

SHARDS_AT_ONCE = 2  # A second shard keeps the batch full while the first runs out.


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that a batch worker needs to load the model and to complete each row's request."""

    settings: Settings
    names: tuple[str, ...]
    """The names by which a row may refer to the model."""
    fingerprint: str
    defaults: Json
    """Default request fields, for the rows that lack them."""
    quality: str
    min_quality: str | None = None
    """The lowest rung allowed. If it is None, the calibration decides."""


class BatchWorker:
    """Loads an engine of its own, fetches rows from the coordinator, and reports their outcomes."""

    def __init__(self, config: WorkerConfig, call_coordinator: CallCoordinator) -> None:
        from mercury_serve.replica.loading import load_engine, start_async_engine

        settings, text = config.settings, ModelText.load(config.settings)
        engine = load_engine(settings, text)
        if engine.loop.model_fingerprint != config.fingerprint:
            raise MercuryError(
                f"a worker has other weights for {settings.model} than this machine; pin them with --revision"
            )
        self._config, self._call_coordinator = config, call_coordinator
        self._name = uuid.uuid4().hex[:8]
        self._engine = start_async_engine(engine, settings, text, self._name)
        self._model = ServedModel(settings, text, self._engine)
        # A few rows wait beyond the batch size, so that a freed slot is filled in the next step.
        spare = max(2, settings.max_sequences // 4)
        self._slots = asyncio.Semaphore(settings.max_sequences + spare)
        self._report_lock = asyncio.Lock()
        self._rung, self._running = config.quality, 0
        self._totals = Counter(rows=1, prompts=1, answers=1)  # Uncached tokens, for `_speeds`.

    async def run_shard(self, start: int, end: int) -> None:
        """Answers a shard of the queue. On return, the coordinator has every outcome of the shard."""

        async def missing() -> AsyncIterator[tuple[int, RowRequest]]:
            for row in await self._call_coordinator("missing", start, end):
                yield row

        await self._report([])
        # All the rows start at once and wait for `_slots`, which the worker's shards share.
        await run_rows(missing(), self._answer, lambda: end - start, self._report)

    def close(self) -> None:
        self._engine.close()

    async def _answer(self, row: tuple[int, RowRequest]) -> FinishedRow:
        number, request = row
        async with self._slots:
            self._running, rung = self._running + 1, self._rung
            outcome = await answer(partial(self._resolve, request, rung))
            self._running -= 1
        if not self._engine.is_healthy:  # The row is not to blame, and another worker may do it.
            raise MercuryError("the model has stopped making progress")
        if usage := outcome.usage:
            uncached = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            self._totals.update(rows=1, prompts=uncached, answers=usage["completion_tokens"])
        return FinishedRow(number, rung, outcome.encode())

    def _resolve(self, row: RowRequest, rung: str) -> tuple[GenerationRequest, ServedModel]:
        config = self._config
        given = {name: value for name, value in row.body.items() if value is not None}
        request = parse_request(
            RowRequest(row.url, {"model": config.names[0]} | config.defaults | given)
        )
        if request.model not in config.names:
            wanted = request.model[:200]
            message = f"the row asks for {wanted!r}, and this job runs {config.names[0]!r}"
            raise ApiError(404, message, "model_not_found", "model")
        asked = request.asked_quality
        request.sampling()  # This refuses `min_quality` above `quality`, before either is replaced.
        # The job's quality is only a default. A row is overruled only by a lower rung that --finish-by forces.
        best = HIGH if rung == config.quality else rung
        chosen = clamp_rung(asked or rung, best, request.min_quality or RUNGS[-1])
        effort = request.reasoning_effort
        update = {"quality": chosen, "reasoning_effort": "none" if effort == "instant" else effort}
        return request.model_copy(update=update), self._model

    async def _report(self, rows: list[FinishedRow]) -> None:
        async with self._report_lock:
            running = min(self._running, self._config.settings.max_sequences)
            speeds = self._speeds()
            self._rung = await self._call_coordinator("report", self._name, rows, running, speeds)

    def _speeds(self) -> dict[str, float]:
        """Returns each usable rung's speed relative to `high`, for a row of average length."""
        controller, totals = self._engine.controller, self._totals
        prompt, length = totals["prompts"] / totals["rows"], totals["answers"] / totals["rows"]
        floor = self._config.min_quality or controller.forecast.profile.ladder.floor
        lowest = clamp_rung(floor, best=self._config.quality)
        work = controller.work_by_rung(prompt, length)
        return {rung: work[HIGH] / own for rung, own in work.items() if not is_below(rung, lowest)}


StatusCallback = Callable[[Status], None]
"""A callback that gets the status about twice a second. It raises to stop the run."""

WATCH_SECONDS = 0.5
_MAX_SHARDS = 4096  # Ray Data keeps a block in the driver's memory for each shard.


def shards(
    rows: int, max_sequences: int, workers: int, limit: int = _MAX_SHARDS
) -> list[tuple[int, int]]:
    """Returns shards that are long enough to fill a batch, and short enough that every worker gets some."""
    size = max(
        -(-rows // limit), min(2 * max_sequences, -(-rows // (4 * SHARDS_AT_ONCE * workers)))
    )
    if workers == 1:
        size = max(size, max_sequences)
    return [(start, start + size) for start in range(0, rows, size)]


def run_in_process(assignment: Assignment, config: WorkerConfig, watch: StatusCallback) -> Status:
    """Runs an assignment with one worker and no Ray, and returns the final status."""
    coordinator, writer = Coordinator(assignment), ThreadPoolExecutor(1, "coordinator")

    async def call_coordinator(method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(writer.submit(getattr(coordinator, method), *arguments))

    async def work() -> None:
        queue = iter(shards(assignment.rows, config.settings.max_sequences, 1, assignment.rows))

        async def consume() -> None:
            for start, end in queue:
                await worker.run_shard(start, end)

        consumers = asyncio.gather(*(consume() for _ in range(SHARDS_AT_ONCE)))
        try:
            while not consumers.done():
                await asyncio.wait([consumers], timeout=WATCH_SECONDS)
                watch(await call_coordinator("status"))
            consumers.result()
        finally:
            consumers.cancel()
            await asyncio.gather(consumers, return_exceptions=True)

    worker = BatchWorker(config, call_coordinator)
    try:
        asyncio.run(work())
        return coordinator.status()
    finally:
        worker.close()
        writer.shutdown()
        coordinator.close()
