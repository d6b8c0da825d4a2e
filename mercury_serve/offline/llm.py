"""`LLM`: the public Python API that takes text, as vLLM's users know it."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mercury_engines import MercuryError, RequestError
from mercury_engines.models.sources.source import DEFAULT_MODEL
from mercury_serve.config import load_settings
from mercury_serve.config.settings import WHOLE_SERVICE
from mercury_serve.config.vllm import translate
from mercury_serve.offline.answerer import BlockingAnswerer, WorkerConfig
from mercury_serve.offline.rows import Json, RowRequest
from mercury_serve.offline.task import Choices, RowTask

logger = logging.getLogger(__name__)

_FOR_SERVERS = (WHOLE_SERVICE - {"models", "pinned_revisions"}) | {
    "deadline_ms", "ttft_ms", "tpot_ms", "failover_retries", "failover_seconds", "min_replicas",
    "max_replicas", "scale_down_seconds", "startup_seconds", "target_utilization", "quality_budget",
}  # fmt: skip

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
    schema_error: str | None = None
    """How the text or a tool call breaks its JSON schema, if it does."""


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
        self._answerer = load_answerer(model, settings, RowTask())

    def generate(
        self, prompts: str | Sequence[str | Sequence[int]], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continues each prompt. `sampling_params` is for all of them, or a list with one for each."""
        given = _listed(prompts, "prompts")
        return self._complete("/v1/completions", "prompt", given, sampling_params, {})

    def chat(
        self, messages: Messages | Sequence[Messages], sampling_params: Params = None, **fields: Any
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list. Keywords are more request fields, such as `tools`."""
        given = _listed(messages, "messages")
        if given and isinstance(given[0], Mapping):
            given = [given]
        return self._complete("/v1/chat/completions", "messages", given, sampling_params, fields)

    def classify(
        self, texts: str | Sequence[str], choices: Choices, question: str | None = None
    ) -> list[dict[str, float]]:
        """Returns for each text the probability of each choice, the likeliest first."""
        if not (task := RowTask(choices=choices)).labels:
            raise RequestError("give two or more choices", "choices")
        task, given = replace(task, question=question), _listed(texts, "texts")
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
        if not all(isinstance(own, Mapping) for own in each):
            raise RequestError("sampling_params must be a SamplingParams, or a list of them")
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(each)} sampling_params")
        if any(name in own for own in each):
            raise RequestError(f"sampling_params cannot set {name}", name)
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
            if outcome.failed and "answer" not in outcome.body:
                fault = outcome.body["error"]
                message = f"prompt {number}: {fault['message']}"
                if outcome.may_be_retried:
                    raise MercuryError(message)
                raise RequestError(message, fault["param"], fault["code"])
        # An answer that breaks its schema says so itself, and must not cost the caller the others.
        return [outcome.body.get("answer", outcome.body) for outcome in outcomes]


def load_answerer(
    model: str | Path, given: Mapping[str, Any], task: RowTask, raw: bool = False
) -> BlockingAnswerer:
    """Loads the model with the settings that a program has `given`, under our names or vLLM's."""
    if "model" in given:
        raise MercuryError("give the model as the argument `model`, not among the settings")
    translation = translate(given, str)
    for note in translation.notes:
        logger.warning("%s", note)
    if names := ", ".join(sorted(translation.settings.keys() & _FOR_SERVERS)):
        logger.warning("Only a server uses these settings: %s", names)
    settings = load_settings(translation.settings | {"model": str(model)}).only_model()
    config = WorkerConfig(settings, (settings.name,), task=task)
    config.require_valid_fields(raw)
    return BlockingAnswerer(config)


def _listed(given: Any, name: str) -> list[Any]:
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise RequestError(f"{name} must be a list, not {type(given).__name__}", name)
    return [given] if isinstance(given, str) else list(given)


def _output(choice: Json) -> CompletionOutput:
    message = choice.get("message", {})
    return CompletionOutput(
        choice["index"],
        choice.get("text") or message.get("content") or "",
        choice["finish_reason"],
        message.get("reasoning"),
        message.get("tool_calls", ()),
        choice["logprobs"],
        choice.get("schema_error"),
    )
