"""A batch worker, which answers shards of a job's rows, and the way to run one in this process."""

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
from mercury_serve.batch.runner import answer, parsed, run_rows
from mercury_serve.config import Settings
from mercury_serve.gateway.models import ServedModel
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.requests import GenerationRequest
from mercury_serve.text.model_text import ModelText

CallCoordinator = Callable[..., Awaitable[Any]]
"""Takes the name of one of the desk's methods, and its arguments."""

SHARDS_AT_ONCE = 2  # So that the batch stays full while one of them runs out.


@dataclass(frozen=True)
class WorkerConfig:
    settings: Settings
    names: tuple[str, ...]
    """What a row may call the model."""
    fingerprint: str
    defaults: Json
    """Request fields, for the rows that lack them."""
    quality: str
    min_quality: str | None = None
    """None leaves it to the calibration."""


class BatchWorker:
    def __init__(self, config: WorkerConfig, call_coordinator: CallCoordinator) -> None:
        from mercury_serve.replica.loading import load_engine, start_async_engine

        settings, text = config.settings, ModelText.load(config.settings)
        engine = load_engine(settings, text)
        if engine.loop.model_fingerprint != config.fingerprint:
            raise MercuryError(
                f"a worker has other weights for {settings.model} than this machine; pin them with --revision"
            )
        self._config, self._call_coordinator, self._name = (
            config,
            call_coordinator,
            uuid.uuid4().hex[:8],
        )
        self._worker = start_async_engine(engine, settings, text, self._name)
        self._model = ServedModel(settings, text, self._worker)
        # A few more than a batch holds, so that a freed slot is filled in the next step.
        self._slots = asyncio.Semaphore(
            settings.max_sequences + max(2, settings.max_sequences // 4)
        )
        self._handing_in = asyncio.Lock()
        self._rung, self._running = config.quality, 0
        self._totals = Counter(rows=1, prompts=1, answers=1)  # Uncached tokens, for `_speeds`.

    async def do(self, start: int, end: int) -> None:
        """When it returns, the desk has every outcome of this stretch."""

        async def missing() -> AsyncIterator[tuple[int, RowRequest]]:
            for row in await self._call_coordinator("missing", start, end):
                yield row

        await self._report([])
        # All the rows start at once and wait for `_slots`, which the worker's shards share.
        await run_rows(missing(), self._answer, lambda: end - start, self._report)

    def close(self) -> None:
        self._worker.close()

    async def _answer(self, row: tuple[int, RowRequest]) -> FinishedRow:
        number, request = row
        async with self._slots:
            self._running, rung = self._running + 1, self._rung
            outcome = await answer(partial(self._prepared, request, rung))
            self._running -= 1
        if not self._worker.is_healthy:  # The row is not to blame, and another worker may do it.
            raise MercuryError("the model has stopped making progress")
        if usage := outcome.usage:
            uncached = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            self._totals.update(rows=1, prompts=uncached, answers=usage["completion_tokens"])
        return FinishedRow(number, rung, outcome.encode())

    def _prepared(self, row: RowRequest, rung: str) -> tuple[GenerationRequest, ServedModel]:
        config = self._config
        given = {name: value for name, value in row.body.items() if value is not None}
        request = parsed(RowRequest(row.url, {"model": config.names[0]} | config.defaults | given))
        if request.model not in config.names:
            message = (
                f"the row asks for {request.model[:200]!r}, and this job runs {config.names[0]!r}"
            )
            raise ApiError(404, message, "model_not_found", "model")
        asked = request.asked_quality
        request.sampling()  # Refuses a floor above the quality, before either is replaced.
        # The job's own rung is a default. Only a lower one, which time has forced, overrules a row.
        best = HIGH if rung == config.quality else rung
        chosen = clamp_rung(asked or rung, best, request.min_quality or RUNGS[-1])
        effort = request.reasoning_effort
        paced = {"quality": chosen, "reasoning_effort": "none" if effort == "instant" else effort}
        return request.model_copy(update=paced), self._model

    async def _report(self, rows: list[FinishedRow]) -> None:
        async with self._handing_in:
            running = min(self._running, self._config.settings.max_sequences)
            self._rung = await self._call_coordinator(
                "report", self._name, rows, running, self._speeds()
            )

    def _speeds(self) -> dict[str, float]:
        forecast, totals = self._worker.controller.forecast, self._totals
        prompt, length = totals["prompts"] / totals["rows"], totals["answers"] / totals["rows"]
        floor = self._config.min_quality or forecast.profile.ladder.floor
        lowest = clamp_rung(floor, best=self._config.quality)
        usable = (rung for rung in forecast.rungs.paces if not is_below(rung, lowest))
        work = {rung: forecast.work(prompt, prompt, length, rung) for rung in usable}
        return {rung: work[HIGH] / seconds for rung, seconds in work.items()}


Watch = Callable[[Status], None]
"""Told the status about twice a second. It raises to stop the run."""

WATCH_SECONDS = 0.5
_MAX_SHARDS = 4096  # For each, Ray Data keeps a block in the driver's memory.


def shards(
    rows: int, max_sequences: int, workers: int, most: int = _MAX_SHARDS
) -> list[tuple[int, int]]:
    """Long enough to fill a batch, and short enough that every worker gets some."""
    size = max(-(-rows // most), min(2 * max_sequences, -(-rows // (4 * SHARDS_AT_ONCE * workers))))
    if workers == 1:
        size = max(size, max_sequences)
    return [(start, start + size) for start in range(0, rows, size)]


def in_this_process(assignment: Assignment, config: WorkerConfig, watch: Watch) -> Status:
    coordinator, writer = Coordinator(assignment), ThreadPoolExecutor(1, "desk")

    async def call_coordinator(method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(writer.submit(getattr(coordinator, method), *arguments))

    async def work() -> None:
        queue = iter(shards(assignment.rows, config.settings.max_sequences, 1, assignment.rows))

        async def lane() -> None:
            for start, end in queue:
                await worker.do(start, end)

        lanes = asyncio.gather(*(lane() for _ in range(SHARDS_AT_ONCE)))
        try:
            while not lanes.done():
                await asyncio.wait([lanes], timeout=WATCH_SECONDS)
                watch(await call_coordinator("status"))
            lanes.result()
        finally:
            lanes.cancel()
            await asyncio.gather(lanes, return_exceptions=True)

    worker = BatchWorker(config, call_coordinator)
    try:
        asyncio.run(work())
        return coordinator.status()
    finally:
        worker.close()
        writer.shutdown()
        coordinator.close()
