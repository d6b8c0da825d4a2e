"""Answers rows with an engine of its own, for the command's workers, the `LLM` class and the Ray Data stage."""

import asyncio
import random
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, TypeVar

from mercury_engines import MercuryError, RequestError
from mercury_engines.hooks import HIGH
from mercury_serve.config import Settings
from mercury_serve.gateway.core.handler import Handler
from mercury_serve.gateway.core.models import ModelFront, ServedModel
from mercury_serve.offline.rows import Json, Outcome, RowRequest
from mercury_serve.offline.runner import answer, parse_request
from mercury_serve.offline.task import RowTask
from mercury_serve.protocol.errors import ApiError
from mercury_serve.text.model_text import ModelText

M = TypeVar("M", bound=ModelFront)


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that is needed to load the model and to complete each row's request."""

    settings: Settings
    names: tuple[str, ...]
    """The names by which a row may refer to the model."""
    fingerprint: str | None = None
    """That of the weights which every worker must find, before any quantisation."""
    task: RowTask = field(default_factory=RowTask)
    quality: str = HIGH
    min_quality: str | None = None
    """The lowest rung allowed. If it is None, the calibration decides."""

    def parse(self, row: RowRequest, rung: str, number: int = 0) -> Handler[Any]:
        """Parses one of the requests of the row `number`, to be run at `rung`."""
        handler = parse_request(RowRequest(row.url, {"model": self.names[0]} | row.body))
        # The job's quality is only a default. A row is overruled only by a lower rung that --finish-by forces.
        best = HIGH if rung == self.quality else rung
        if self.settings.seed is None:
            return handler.in_job(rung, best, None)
        # A seed that depends only on the row is the same in any order, on any worker and after a resume.
        seed = random.Random(f"{self.settings.seed} {number}").getrandbits(62)
        return handler.in_job(rung, best, seed)

    def model_for(self, name: str, model: M) -> M:
        """Returns the model, or the adapter of it that a row names."""
        if found := model if name in self.names else model.named(name):
            return found
        message = f"the row asks for {name[:200]!r}, and this job runs {self.names[0]!r}"
        raise ApiError(404, message, "model_not_found", "model")

    def require_valid_fields(self, raw: bool) -> None:
        """Refuses a field of the job that no request takes, even if the task has no use for it."""
        if taken := sorted(self.task.fields.keys() & {"prompt", "messages"}):
            raise RequestError(
                f"{taken[0]} comes from each row, and is no field of a job", taken[0]
            )
        try:
            parse_request(sample_row(raw, {"model": self.names[0]} | self.task.fields))
        except ApiError as error:
            raise error.as_request_error() from None

    def prompts(self, row: RowRequest, text: ModelText) -> list[list[int]]:
        """Returns the token ids of a row's prompts with no engine, or raises what the row would fail with."""
        model = ModelFront(self.settings, text)
        parsed = (self.parse(request, self.quality) for request in self.task.requests(row))
        groups = (h.group(self.model_for(h.body.model, model), None, time.time()) for h in parsed)
        return [each.prompt for group in groups for each in group.requests[:: group.reply.n]]


def sample_row(raw: bool, fields: Json) -> RowRequest:
    """Returns a row with a one-word prompt, on which a job's fields can be tried."""
    if raw or "suffix" in fields:
        return RowRequest("/v1/completions", fields | {"prompt": "?"})
    turns = [{"role": "user", "content": "?"}]
    return RowRequest("/v1/chat/completions", fields | {"messages": turns})


class RowAnswerer:
    """Any number of rows may be given at once. They enter the engine as it has room."""

    def __init__(self, config: WorkerConfig, rung: Callable[[], str]) -> None:
        """`rung` gives that of a row which starts now."""
        from mercury_engines.models.model import Model
        from mercury_serve.replica.loading import load_engine, start_async_engine

        settings, text = config.settings, ModelText.load(config.settings)
        if config.fingerprint and config.fingerprint != Model(text.source).fingerprint:
            raise MercuryError(
                f"a worker has other weights for {settings.model} than this machine; pin them with --revision"
            )
        engine = load_engine(settings, text)
        self._config, self.name = config, uuid.uuid4().hex[:8]
        self.engine = start_async_engine(engine, settings, text, self.name)
        self.model = ServedModel(settings, text, self.engine)
        # A few rows wait beyond the batch size, so that a freed slot is filled in the next step.
        self._slots = asyncio.Semaphore(
            settings.max_sequences + max(2, settings.max_sequences // 4)
        )
        self._rung, self.running = rung, 0

    async def answer(self, row: RowRequest, number: int) -> tuple[str, Outcome]:
        """Returns the rung at which the row ran, and its outcome."""
        task = self._config.task
        try:
            requests = task.requests(row)
        except ApiError as error:
            return self._rung(), Outcome.of(error)
        async with self._slots:
            self.running, rung = self.running + 1, self._rung()
            outcomes = [
                await answer(partial(self._resolve, each, rung, number)) for each in requests
            ]
            self.running -= 1
        if not self.engine.is_healthy:  # The row is not to blame, and another worker may do it.
            raise MercuryError("the model has stopped making progress")
        return rung, task.joined(outcomes)

    def _resolve(self, row: RowRequest, rung: str, number: int) -> tuple[Handler[Any], ServedModel]:
        handler = self._config.parse(row, rung, number)
        return handler, self._config.model_for(handler.body.model, self.model)


class BlockingAnswerer:
    """A `RowAnswerer` with an event loop of its own, so that any thread may call it, also in a notebook."""

    def __init__(self, config: WorkerConfig) -> None:
        self._answerer, self._config = RowAnswerer(config, lambda: config.quality), config
        self._numbers = count()
        self._loop: asyncio.AbstractEventLoop | None = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def refusal(self, row: RowRequest) -> ApiError | RequestError | None:
        try:
            self._config.prompts(row, self._answerer.model.text)
        except (ApiError, RequestError) as error:
            return error
        return None

    def answer(self, rows: Sequence[RowRequest]) -> list[Outcome]:
        """Rows that must get the same answer are answered once."""
        if self._loop is None:
            raise MercuryError("the model has been closed")
        defaults = dict(self._answerer.model.text.sampling_defaults)
        keys = [
            repr(row) if self._config.task.is_repeatable(row, defaults) else at
            for at, row in enumerate(rows)
        ]
        distinct = dict(zip(keys, rows, strict=True))

        async def answer_all() -> list[tuple[str, Outcome]]:
            return await asyncio.gather(
                *map(self._answerer.answer, distinct.values(), self._numbers)
            )

        running = asyncio.run_coroutine_threadsafe(answer_all(), self._loop)
        try:
            found = dict(zip(distinct, running.result(), strict=True))
        finally:
            running.cancel()  # After Ctrl-C, the engine must not go on with the rows.
        return [found[key][1] for key in keys]

    def close(self) -> None:
        if loop := self._loop:
            self._loop = None
            self._answerer.engine.close()
            loop.call_soon_threadsafe(loop.stop)
