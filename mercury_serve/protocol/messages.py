"""The turns of a chat, and the tools that it may call."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mercury_serve.protocol.body import ANY, Body, invalid

MOST_TOOLS = 128

ToolName = Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=128)]


class Function(Body):
    neutral = {"strict": (ANY,)}  # Arguments always follow their schema.

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class FunctionCall(Body):
    neutral = {"parsed_arguments": (ANY,)}

    name: str
    arguments: str = ""

    def for_template(self) -> dict[str, Any]:
        """Templates want the arguments parsed. Those of a call that was cut stay a string."""
        try:
            arguments = json.loads(self.arguments or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()  # Raises on half a surrogate pair.
        except (ValueError, RecursionError):
            arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class ToolCall(Body):
    neutral = {"index": (ANY,)}

    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    # The last two come along when a client sends back the message that it parsed.
    neutral = {"annotations": ([],), "parsed": (ANY,), "reasoning": (ANY,)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text":
                raise invalid(
                    f"parts of type {kind!r:.40} are not supported; this model reads only text"
                )
            if not isinstance(part.get("text"), str):
                raise invalid("a text part needs a string named text")
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and self.tool_calls:
            raise invalid("only an assistant's message can have tool_calls")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise invalid("content is required")
        return self

    @property
    def concerns_tools(self) -> bool:
        return bool(self.tool_calls) or self.role in ("tool", "function")

    @property
    def texts(self) -> list[str]:
        """All that its author wrote."""
        calls = [text for call in self.tool_calls for _, text in call.function]
        return [self.content, self.name or "", self.reasoning_content or "", *calls]

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        fields["role"] = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        if self.tool_calls:
            fields["tool_calls"] = [
                call.model_dump() | {"function": call.function.for_template()}
                for call in self.tool_calls
            ]
        return fields


class FunctionName(Body):
    name: str


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function"]
    function: FunctionName | None = None

    @model_validator(mode="after")
    def _names_its_function(self) -> Self:
        if (self.type == "function") != (self.function is not None):
            raise invalid(
                'give "none", "auto", "required", or type "function" with a function\'s name'
            )
        return self
