"""The request fields that shape an answer's text: structured output and glossaries."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, StringConstraints, model_validator

from mercury_serve.protocol.body import ANY, Body, invalid

MAX_TERMS = 1000

Language = Literal["python", "java", "javascript", "typescript", "go", "cpp"]
Schema = dict[str, Any] | str
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]
Term = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class Format(NamedTuple):
    """A structured-output constraint in one common form, whichever request field asked for it."""

    kind: Literal["json", "regex", "choice"]
    value: Any
    param: str
    """The request field that asked for it, for error messages."""
    is_strict: bool = True
    """If false, schema keywords that a grammar cannot enforce are left to the model rather than refused."""


class NamedSchema(Body):
    neutral = {"name": (ANY,), "description": (ANY,)}

    value: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid('json_schema goes with type "json_schema", and that type needs it')
        return self

    def formats(self) -> list[Format]:
        if self.json_schema:
            param = "response_format.json_schema.schema"
            return [Format("json", self.json_schema.value, param, self.json_schema.strict)]
        return (
            [] if self.type == "text" else [Format("json", {"type": "object"}, "response_format")]
        )


class StructuredOutputs(Body):
    """vLLM's."""

    schema_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None

    def formats(self) -> list[Format]:
        any_object = {"type": "object"} if self.json_object else None
        return [
            Format("json", self.schema_, "structured_outputs.json"),
            Format("json", any_object, "structured_outputs.json_object"),
            Format("regex", self.regex, "structured_outputs.regex"),
            Format("choice", self.choice, "structured_outputs.choice"),
        ]


# Terms whose spelling is fixed (`keep`) or that are rewritten (`replace`) in the answer.
class Glossary(Body):
    keep: list[Term] = Field([], max_length=MAX_TERMS, fail_fast=True)
    replace: dict[Term, Annotated[str, Field(max_length=200)]] = Field({}, max_length=MAX_TERMS)

    @model_validator(mode="after")
    def _check_no_overlap(self) -> Self:
        if both := {term.casefold() for term in self.keep} & set(map(str.casefold, self.replace)):
            raise invalid(f"{min(both)!r} is both kept and replaced")
        return self

    def __bool__(self) -> bool:
        return bool(self.keep or self.replace)

    def spellings(self) -> dict[str, str]:
        """Maps each term to the text that is written in its place."""
        return {term: term for term in self.keep} | self.replace
