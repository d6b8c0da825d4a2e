"""The batch worker, which answers shards of a job's rows, and a way to run one in this process."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mercury_engines.hooks import HIGH
from mercury_engines.sampling import clamp_rung, is_below
from mercury_serve.batch.command.coordinator import Assignment, Coordinator, FinishedRow, Status
from mercury_serve.offline.answerer import RowAnswerer, WorkerConfig
from mercury_serve.offline.rows import RowRequest
from mercury_serve.offline.runner import run_rows

CallCoordinator = Callable[..., Awaitable[Any]]
"""Calls a method of `Coordinator`, given its name and its arguments."""

SHARDS_AT_ONCE = 2  # A second shard keeps the batch full while the first runs out.


class BatchWorker:
    """Fetches rows from the coordinator, and reports their outcomes."""

    def __init__(self, config: WorkerConfig, call_coordinator: CallCoordinator) -> None:
        self._config, self._call_coordinator = config, call_coordinator
        self._rung = config.quality
        self._answerer = RowAnswerer(config, lambda: self._rung)
        self._report_lock = asyncio.Lock()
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
        self._answerer.engine.close()

    async def _answer(self, row: tuple[int, RowRequest]) -> FinishedRow:
        number, request = row
        rung, outcome = await self._answerer.answer(request, number)
        if usage := outcome.usage:
            uncached = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            self._totals.update(rows=1, prompts=uncached, answers=usage["completion_tokens"])
        return FinishedRow(number, rung, outcome.encode())

    async def _report(self, rows: list[FinishedRow]) -> None:
        answerer = self._answerer
        async with self._report_lock:
            running = min(answerer.running, self._config.settings.max_sequences)
            self._rung = await self._call_coordinator(
                "report", answerer.name, rows, running, self._speeds()
            )

    def _speeds(self) -> dict[str, float]:
        """Returns each usable rung's speed relative to `high`, for a row of average length."""
        controller, totals = self._answerer.engine.controller, self._totals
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
    at_once = SHARDS_AT_ONCE * workers
    filling = max_sequences if workers == 1 else min(max_sequences, -(-rows // at_once))
    size = max(-(-rows // limit), filling, min(2 * max_sequences, -(-rows // (4 * at_once))))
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
