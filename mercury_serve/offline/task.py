"""What a job asks of every row."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mercury_engines import MercuryError, RequestError
from mercury_serve.offline.fields import (
    DECISION_FIELDS,
    DECISIONS,
    FORMATS,
    own_fields,
    with_job_fields,
)
from mercury_serve.offline.rows import Json, Outcome, RowRequest
from mercury_serve.protocol.decisions import Question
from mercury_serve.protocol.errors import ApiError, bad_row

_QUESTION = "Which of these does the user's text fit best?"


Choice = str | bool | Mapping[str, Any]
Choices = Sequence[Choice] | Mapping[str, str]
"""Labels, objects with a `value` and a `description`, or a mapping from each label to its description."""


@dataclass(frozen=True, kw_only=True)
class RowTask:
    """With `choices` alone, a row gets a label and no text. With a schema too, it gets both."""

    fields: Json = field(default_factory=dict)
    """Request fields, for the rows that lack them."""
    schema: Json | None = None
    choices: Choices = ()
    question: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.choices, str | bytes) or not isinstance(self.choices, Collection):
            raise RequestError("choices must be a list, or a mapping to descriptions", "choices")
        if self.question and not self._listed:
            raise MercuryError("--question needs --choices")
        if self._listed:
            try:
                Question.parse(self._question)
            except ApiError as error:
                raise error.as_request_error() from None
        if not isinstance(self.schema, dict | None):
            raise MercuryError("a JSON schema must be an object")
        if self.schema is not None and (others := sorted(self.fields.keys() & FORMATS)):
            raise MercuryError(f"give a JSON schema or {others[0]}, not both")

    @property
    def identity(self) -> Json:
        given = {"json_schema": self.schema, "choices": self._listed, "question": self.question}
        return self.fields | {name: value for name, value in given.items() if value}

    @property
    def labels(self) -> bool:
        return bool(self._listed)

    @property
    def generates(self) -> bool:
        return self.schema is not None or not self.labels

    @cached_property
    def answer_schema(self) -> Json | None:
        """The schema, without OpenAI's `{"name", "schema"}` around it, which would allow any answer."""
        found = self.schema
        for name in ("json_schema", "schema"):
            if found and isinstance(found.get(name), dict) and "properties" not in found:
                found = found[name]
        return found

    def unused(self, names: Iterable[str]) -> list[str]:
        """Returns those of the request fields that cannot affect this task."""
        return [] if self.generates else sorted(set(names) - DECISION_FIELDS)

    @cached_property
    def _listed(self) -> list[Choice]:
        if isinstance(self.choices, Mapping):
            return [{"value": value, "description": text} for value, text in self.choices.items()]
        return list(self.choices)

    @cached_property
    def _question(self) -> Json:
        choices = [dict(c) if isinstance(c, Mapping) else {"value": c} for c in self._listed]
        return {"type": "choice", "instructions": self.question or _QUESTION, "choices": choices}

    def requests(self, row: RowRequest) -> list[RowRequest]:
        """Returns a row's requests: the one that generates, and then the one that decides."""
        filled = with_job_fields(row, self.fields)
        if row.url == DECISIONS:
            return [filled]
        requests = [self._shaped(filled)] if self.generates else []
        return [*requests, self._decision(filled.body)] if self.labels else requests

    def _shaped(self, row: RowRequest) -> RowRequest:
        """`strict` would refuse what no grammar enforces. Without it, the finished answer is checked."""
        if self.schema is None:
            return row
        if others := sorted(row.body.keys() & FORMATS):
            raise bad_row(f"{others[0]} cannot be combined with the job's JSON schema", others[0])
        form = {"type": "json_schema", "json_schema": {"schema": self.answer_schema}}
        return RowRequest(row.url, row.body | {"response_format": form})

    def _decision(self, body: Json) -> RowRequest:
        turns = body.get("messages", body.get("prompt"))
        if self.generates and isinstance(turns, list):
            # The system prompt is for the other request.
            turns = [t for t in turns if not (isinstance(t, dict) and t.get("role") == "system")]
        passed = {name: body[name] for name in body.keys() & DECISION_FIELDS}
        return RowRequest(DECISIONS, passed | {"input": turns, "questions": [self._question]})

    def is_repeatable(self, row: RowRequest, model_defaults: Json) -> bool:
        """Whether an equal row would get an equal answer."""
        own = self.fields | own_fields(row.body)
        body = ({} if "preset" in own else model_defaults) | own
        is_greedy = 0 in (body.get("temperature"), body.get("top_p")) or body.get("top_k") == 1
        return row.url == DECISIONS or not self.generates or is_greedy or "seed" in body

    def joined(self, outcomes: list[Outcome]) -> Outcome:
        """Makes one outcome of those of a row's requests."""
        first, last = outcomes[0], outcomes[-1]
        if failure := next((each for each in outcomes if each.failed), None):
            return failure
        if self.labels and last.body["answers"][0]["type"] == "refusal":
            return Outcome.of(bad_row("the content filter refused the row", code="content_filter"))
        if first is last:
            return first
        usage = first.usage | {
            "prompt_tokens": first.usage["prompt_tokens"] + last.usage["prompt_tokens"]
        }
        return Outcome(200, first.body | {"answers": last.body["answers"], "usage": usage})
