"""`GenerationStage`: a stage for Ray Data that answers the rows of a dataset."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow

from mercury_engines.models.sources.source import DEFAULT_MODEL
from mercury_serve.offline.columns import AnswerColumns, with_columns
from mercury_serve.offline.layout import RowLayout, RowMaker
from mercury_serve.offline.llm import load_answerer
from mercury_serve.offline.rows import Json, Outcome, RowRequest
from mercury_serve.offline.task import Choices, RowTask

logger = logging.getLogger(__name__)


class GenerationStage:
    """A class for Ray Data's `map_batches`, which adds to each row the columns that `mercury batch` would.

    The keywords are that command's flags. `fields` are request fields, and `settings` are as for `LLM`.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        template: str | None = None,
        prompt_column: str | None = None,
        system: str | None = None,
        raw: bool = False,
        json_schema: Json | None = None,
        choices: Choices = (),
        question: str | None = None,
        fields: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        layout = RowLayout(template=template, prompt_column=prompt_column, system=system, raw=raw)
        self._maker = RowMaker(layout)
        self._task = RowTask(
            fields=dict(fields or {}), schema=json_schema, choices=choices, question=question
        )
        if names := ", ".join(self._task.unused(self._task.fields)):
            logger.warning("choices alone generate no text, so these fields are unused: %s", names)
        # Ray sets this variable to the CPUs that it grants an actor.
        threads = (
            {"threads": os.environ["OMP_NUM_THREADS"]} if "OMP_NUM_THREADS" in os.environ else {}
        )
        self._answerer = load_answerer(model, threads | dict(settings or {}), self._task, raw)

    def __call__(self, batch: Any) -> Any:
        """Takes a batch in any of Ray Data's formats, and returns an Arrow table."""
        if isinstance(batch, Mapping):
            # Arrow reads no array of arrays, but does read a list of them.
            batch = {
                name: list(cells) if cells.ndim > 1 else cells for name, cells in batch.items()
            }
        table = pyarrow.table(batch)
        self._maker.layout.require_template_columns(table.column_names)
        rows = [self._maker.row((0, columns, None)).request for columns in table.to_pylist()]
        answers = iter(self._answerer.answer([row for row in rows if isinstance(row, RowRequest)]))
        outcomes = (
            next(answers) if isinstance(row, RowRequest) else Outcome.of(row) for row in rows
        )
        added = AnswerColumns(self._task, table.column_names)
        return with_columns(table, [added.of(outcome) for outcome in outcomes], added.schema)
