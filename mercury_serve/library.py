"""The public Python API that takes text: `LLM`, as vLLM's users know it, and a stage for Ray Data."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow

from mercury_engines import MercuryError, RequestError
from mercury_engines.models.source import DEFAULT_MODEL
from mercury_serve.batch.command.answerer import BlockingAnswerer, WorkerConfig
from mercury_serve.batch.command.layout import InputLayout, RowMaker
from mercury_serve.batch.command.task import AnswerColumns, Task, with_columns
from mercury_serve.batch.rows import Json, Outcome, RowRequest
from mercury_serve.config import load_settings
from mercury_serve.config.vllm import translate

Messages = Sequence[Mapping[str, Any]]


class SamplingParams(dict[str, Any]):
    """Any request fields of the HTTP API, as keywords. A plain dictionary works as well."""


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    finish_reason: str
    reasoning: str | None = None
    tool_calls: Sequence[Json] = ()
    logprobs: Json | None = None


@dataclass(frozen=True)
class RequestOutput:
    prompt: Any
    outputs: list[CompletionOutput]
    response: Json
    """The body that the HTTP API would return."""


Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class LLM:
    """A model in this process. Keywords are the server's settings, or vLLM's names for them."""

    def __init__(self, model: str | Path = DEFAULT_MODEL, **settings: Any) -> None:
        self._answerer = _load(model, settings, Task())

    def generate(
        self, prompts: str | Sequence[str | Sequence[int]], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continues each prompt. `sampling_params` is for all of them, or a list with one for each."""
        given = [prompts] if isinstance(prompts, str) else list(prompts)
        return self._complete("/v1/completions", "prompt", given, sampling_params, {})

    def chat(
        self, messages: Messages | Sequence[Messages], sampling_params: Params = None, **fields: Any
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list. Keywords are more request fields, such as `tools`."""
        given = [messages] if messages and isinstance(messages[0], Mapping) else list(messages)
        return self._complete("/v1/chat/completions", "messages", given, sampling_params, fields)

    def classify(
        self, texts: str | Sequence[str], choices: Sequence[str], question: str | None = None
    ) -> list[dict[str, float]]:
        """Returns for each text the probability of each choice, the likeliest first."""
        task = Task(choices=tuple(choices), question=question)
        given = [texts] if isinstance(texts, str) else texts
        bodies = self._bodies(
            [task.requests(RowRequest("", {"prompt": text}))[0] for text in given]
        )
        listed = (body["answers"][0].get("probabilities", ()) for body in bodies)
        ranked = (sorted(each, key=lambda option: -option["probability"]) for each in listed)
        return [{option["value"]: option["probability"] for option in each} for each in ranked]

    def close(self) -> None:
        self._answerer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(
        self, url: str, name: str, prompts: list[Any], params: Params, fields: Json
    ) -> list[RequestOutput]:
        each = params if isinstance(params, Sequence) else [params or {}] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(each)} sampling_params")
        rows = [
            RowRequest(url, {**own, **fields, name: p})
            for p, own in zip(prompts, each, strict=True)
        ]
        return [
            RequestOutput(prompt, list(map(_output, body["choices"])), body)
            for prompt, body in zip(prompts, self._bodies(rows), strict=True)
        ]

    def _bodies(self, rows: list[RowRequest]) -> list[Json]:
        """Every row is checked first, so that a bad one costs no work on the others."""
        try:
            rows = [RowRequest(row.url, json.loads(json.dumps(row.body))) for row in rows]
        except (TypeError, ValueError) as error:
            raise RequestError(
                f"prompts and fields must be text, numbers or JSON: {error}"
            ) from None
        for number, row in enumerate(rows):
            if refusal := self._answerer.refusal(row):
                raise RequestError(f"prompt {number}: {refusal}", refusal.param, refusal.code)
        outcomes = self._answerer.answer(rows)
        for number, outcome in enumerate(outcomes):
            if outcome.failed:
                raise MercuryError(f"prompt {number}: {outcome.body['error']['message']}")
        return [outcome.body for outcome in outcomes]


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
        choices: Sequence[str] = (),
        question: str | None = None,
        fields: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        layout = InputLayout(template=template, prompt_column=prompt_column, system=system, raw=raw)
        self._maker = RowMaker(layout)
        self._task = Task(
            fields=dict(fields or {}), schema=json_schema, choices=tuple(choices), question=question
        )
        # Ray sets this variable to the CPUs that it grants an actor.
        threads = (
            {"threads": os.environ["OMP_NUM_THREADS"]} if "OMP_NUM_THREADS" in os.environ else {}
        )
        self._answerer = _load(model, threads | dict(settings or {}), self._task)

    def __call__(self, batch: Any) -> Any:
        """Takes a batch in any of Ray Data's formats, and returns an Arrow table."""
        if isinstance(
            batch, Mapping
        ):  # Arrow reads no array of arrays, but does read a list of them.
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


def _load(model: str | Path, given: Mapping[str, Any], task: Task) -> BlockingAnswerer:
    settings = load_settings(translate(given, str).settings | {"model": str(model)}).only_model()
    return BlockingAnswerer(WorkerConfig(settings, (settings.name,), task=task))


def _output(choice: Json) -> CompletionOutput:
    message = choice.get("message", {})
    return CompletionOutput(
        choice["index"],
        choice.get("text") or message.get("content") or "",
        choice["finish_reason"],
        message.get("reasoning"),
        message.get("tool_calls", ()),
        choice["logprobs"],
    )
