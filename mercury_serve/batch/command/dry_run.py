"""Shows what a job would do, from an even sample of its rows."""

import time
from collections.abc import Iterable
from contextlib import closing, suppress

from mercury_engines import RequestError
from mercury_serve.batch.command.job import BatchJob
from mercury_serve.batch.command.store import Index
from mercury_serve.offline.answerer import BlockingAnswerer, WorkerConfig
from mercury_serve.offline.rows import Json, RowRequest
from mercury_serve.protocol.errors import ApiError
from mercury_serve.text.model_text import ModelText

_SHOWN, _COUNTED, _TIMED = 3, 2000, 32


def dry_run(job: BatchJob, config: WorkerConfig, text: ModelText) -> Json:
    """The token count is exact up to 2,000 different rows. The time is for one worker on this machine."""
    with job.staged() as (assignment, total), closing(Index(assignment.database)) as index:
        count, first = assignment.rows, index.first_requests(_SHOWN)

        def sample(size: int) -> list[RowRequest]:
            places = sorted({at * count // size for at in range(size)})
            return [request for at in places for _, request in index.missing(at, at + 1)]

        counted, timed = sample(_COUNTED), sample(_TIMED)

    def prompts(rows: Iterable[RowRequest]) -> list[list[int]]:
        found = []
        for row in rows:
            with suppress(ApiError, RequestError):  # The timed rows show how many fail.
                found += config.prompts(row, text)
        return found

    with closing(BlockingAnswerer(config)) as answerer:
        started = time.monotonic()
        outcomes = answerer.answer(timed)
        seconds = time.monotonic() - started
    errors = [outcome.body["error"]["message"] for outcome in outcomes if outcome.failed]
    written = sum(outcome.usage.get("completion_tokens", 0) for outcome in outcomes)
    return {
        "first_prompts": [text.tokenizer.decode(ids, with_control=True) for ids in prompts(first)],
        "rows": total,
        "rows_to_answer": count,
        "prompt_tokens": round(sum(map(len, prompts(counted))) * count / len(counted)),
        "rows_tried": len(timed),
        "rows_tried_that_failed": len(errors),
        "first_error": next(iter(errors), None),
        "estimated_completion_tokens": round(written * count / len(timed)),
        "estimated_worker_seconds": round(seconds * count / len(timed), 1),
    }
