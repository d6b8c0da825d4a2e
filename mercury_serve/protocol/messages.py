"""The messages of a chat request, and the tools that the model may call."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mercury_serve.protocol.body import Body, Echoed, invalid
from mercury_serve.protocol.content import joined_text, reasoning_in

MAX_TOOLS = 128
MAX_AGENT_TOOLS = 1024  # In the Responses and Messages APIs, whose owners take more.
MAX_MESSAGES = 16_384

ToolName = Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=128)]


class Function(Echoed):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(default=False, exclude=True)


class Tool(Echoed):
    type: Literal["function"]
    function: Function


class FunctionCall(Echoed):
    name: str
    arguments: str = ""

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, arguments: Any) -> Any:
        is_parsed = isinstance(arguments, dict)
        return json.dumps(arguments, ensure_ascii=False) if is_parsed else arguments

    def for_template(self) -> dict[str, Any]:
        """Parses the arguments, as chat templates expect. Those of a truncated call stay a string."""
        try:
            arguments = json.loads(self.arguments or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()  # Raises on half a surrogate pair.
        except (ValueError, RecursionError):
            arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class ToolCall(Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Echoed):
    refused = ("audio", "images", "prefix", "partial")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_other_spellings(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if raw.get("function_call") and not raw.get("tool_calls"):
            raw = raw | {"tool_calls": [{"function": raw["function_call"]}]}
        if raw.get("refusal") and not raw.get("content"):
            raw = raw | {"content": raw["refusal"]}
        if raw.get("role") == "assistant" and not raw.get("reasoning_content"):
            given = raw.get("reasoning")
            if text := given if isinstance(given, str) else reasoning_in(raw.get("content")):
                raw = raw | {"reasoning_content": text}
        return raw

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        return joined_text(content)

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and self.tool_calls:
            raise invalid("only an assistant's message can have tool_calls")
        if self.role in ("system", "developer", "user") and "content" not in self.model_fields_set:
            raise invalid("content is required")
        return self

    @property
    def concerns_tools(self) -> bool:
        return bool(self.tool_calls) or self.role in ("tool", "function")

    @property
    def texts(self) -> list[str]:
        """Every string in the message that its author wrote."""
        calls = [text for call in self.tool_calls for _, text in call.function]
        return [self.content, self.name or "", self.reasoning_content or "", *calls]

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        fields["role"] = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        if self.reasoning_content:  # Templates differ in which name they read.
            fields["reasoning"] = self.reasoning_content
        if self.tool_calls:
            fields["tool_calls"] = [
                call.model_dump() | {"function": call.function.for_template()}
                for call in self.tool_calls
            ]
        return fields


def num_user_words(messages: list[Message]) -> int:
    """Returns a lower bound on their tokens: no token spans two words, and a template may skip other roles."""
    return sum(len(message.content.split()) for message in messages if message.role == "user")


class FunctionName(Echoed):
    name: str


class NamedTool(Echoed):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_AGENT_TOOLS, fail_fast=True)


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        has = (self.function is not None, self.allowed_tools is not None)
        if has != (self.type == "function", self.type == "allowed_tools"):
            raise invalid(
                'give "none", "auto", "required", or type "function" or "allowed_tools" '
                "with the object of that name"
            )
        return self

    @property
    def mode(self) -> str:
        if self.allowed_tools:
            return self.allowed_tools.mode
        return "required" if self.function else self.type

    @property
    def names(self) -> list[str] | None:
        """The names of the functions that may be called, or None if all may be."""
        if self.allowed_tools:
            return [tool.function.name for tool in self.allowed_tools.tools]
        return [self.function.name] if self.function else None

    def allows(self, tool: Tool) -> bool:
        return self.names is None or tool.function.name in self.names
