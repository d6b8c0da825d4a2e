"""The body of OpenAI's `/v1/decisions`: closed questions about an input, whose options get probabilities."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, SkipValidation, model_validator

from mercury_serve.protocol.body import ANY, Body, Json, invalid
from mercury_serve.protocol.content import joined_text
from mercury_serve.protocol.field_names import FieldNames
from mercury_serve.protocol.items import as_items, as_messages
from mercury_serve.protocol.messages import MAX_MESSAGES, Message
from mercury_serve.protocol.requests import ModelRequest, TemplateOptions

MAX_QUESTIONS, MAX_OPTIONS = 128, 255
_FIELD_NAMES = {"messages*": "input"}
Label = Annotated[str, Field(min_length=1, max_length=256)]


class Option(NamedTuple):
    """An option as the model sees it."""

    label: str
    description: str = ""


class ChoiceOption(Body):
    value: Label | bool
    description: str = ""


class Level(Body):
    label: Label
    description: str = ""


class Question(Body):
    type: Literal["predicate", "choice", "score"]
    name: str | None = None
    instructions: Annotated[str, BeforeValidator(joined_text, str | list[dict[str, str]])]
    choices: list[ChoiceOption] = Field([], max_length=MAX_OPTIONS, fail_fast=True)
    levels: list[Level] = Field([], max_length=MAX_OPTIONS, fail_fast=True)

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if (bool(self.choices), bool(self.levels)) != (self.type == "choice", self.type == "score"):
            raise invalid(
                "a choice needs choices, a score needs levels, and a predicate takes neither"
            )
        labels = [option.label for option in self.options]
        if len(labels) < 2 or len(set(labels)) < len(labels):
            raise invalid("give two or more options, all different")
        return self

    @property
    def options(self) -> list[Option]:
        if self.type == "predicate":
            return [Option("yes"), Option("no")]
        if self.type == "score":
            return [Option(level.label, level.description) for level in self.levels]
        booleans = {
            str(each.value).lower() for each in self.choices if isinstance(each.value, bool)
        }

        def label(value: str | bool) -> str:
            if isinstance(value, bool):
                return str(value).lower()
            return f"{value} (as text)" if value in booleans else value

        return [Option(label(each.value), each.description) for each in self.choices]


class DecisionRequest(ModelRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    questions: SkipValidation[list[Question]]
    chat_template_kwargs: TemplateOptions = {}

    @property
    def field_names(self) -> FieldNames:
        return _FIELD_NAMES


class DecisionsBody(Body):
    neutral = dict.fromkeys(
        ("prompt_cache_key", "prompt_cache_options", "safety_identifier"), (ANY,)
    )

    model: str
    input: str | list[Json]
    questions: list[Question] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    chat_template_kwargs: TemplateOptions = {}
    cache_salt: str = ""
    priority: int | None = None
    deadline_ms: float | None = None

    def as_request(self) -> DecisionRequest:
        fields: dict[str, Any] = dict(self, messages=as_messages(as_items(self.input)))
        del fields["input"]
        return DecisionRequest.parse(fields, _FIELD_NAMES)
