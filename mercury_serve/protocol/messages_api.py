"""The body of Anthropic's `/v1/messages`, and its translation to a chat."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from mercury_engines import RequestError
from mercury_serve.protocol.body import ANY, Echoed, Translated, invalid
from mercury_serve.protocol.content import part_texts
from mercury_serve.protocol.field_names import FieldNames
from mercury_serve.protocol.items import Json
from mercury_serve.protocol.messages import MAX_AGENT_TOOLS, MAX_MESSAGES
from mercury_serve.protocol.requests import TranslatedChat

# Claude Code's first system block holds a hash that changes, after which nothing could be cached.
_BILLING_HEADER = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Tools that Anthropic runs on its own servers. A date follows each name.
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_")
_FIELD_NAMES = {
    "messages*": "messages",
    "continue_final_message": "messages",
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "tool_choice.function": "tool_choice",
}


class Turn(Echoed):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class AnthropicTool(Echoed):
    type: str = Field("custom", pattern=f"^(custom|({'|'.join(_HOSTED)}).*)$")
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "custom" and self.input_schema is None:
            raise invalid("input_schema is required")
        return self


class AnthropicToolChoice(Echoed):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Echoed):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: NonNegativeInt | None = None


class OutputConfig(Echoed):
    effort: str | None = None
    format: Json | None = None


class MessagesBody(Translated):
    neutral = dict.fromkeys(
        ("cache_control", "context_management", "diagnostics", "inference_geo", "speed"), (ANY,)
    )

    model: str
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | list[Json] = []
    max_tokens: NonNegativeInt | None = None
    stop_sequences: list[str] = []
    tools: list[AnthropicTool] = Field([], max_length=MAX_AGENT_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None

    @property
    def ignored_tools(self) -> list[str]:
        return [tool.type for tool in self.tools if tool.type != "custom"]

    @property
    def field_names(self) -> FieldNames:
        form = "output_config.format" if self.output_config.format else "output_format"
        names = _FIELD_NAMES | {"response_format": form, "response_format.json_schema": form}
        own = (at for at, tool in enumerate(self.tools) if tool.type == "custom")
        for index, at in enumerate(own):
            names[f"tools[{index}].function"] = f"tools[{at}]"
            names[f"tools[{index}].function.parameters"] = f"tools[{at}].input_schema"
        return names

    def as_request(self) -> TranslatedChat:
        blocks = _blocks(self.system)
        system = [each for each in blocks if not str(each.get("text")).startswith(_BILLING_HEADER)]
        messages = [{"role": "system", "content": _system_text(system)}] if system else []
        messages += (message for turn in self.messages for message in _messages(turn))
        ends_in_result = any(
            b.get("type") == "tool_result" for b in _blocks(self.messages[-1].content)
        )
        kind = self.thinking.type
        may_think = ends_in_result if kind == "between_tools" else kind != "disabled"
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        schema = form and {"schema": form.get("schema"), "strict": True}
        named = {"type": "function", "function": {"name": choice.name}}
        chat = {
            "model": self.model,
            "messages": messages,
            "stop": self.stop_sequences,
            "tools": [
                {"type": "function", "function": dict(tool, parameters=tool.input_schema)}
                for tool in self.tools
                if tool.type == "custom"
            ],
            "tool_choice": _TOOL_CHOICES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking_token_budget": self.thinking.budget_tokens if may_think else 0,
            "reasoning_effort": self.output_config.effort,
            "response_format": schema and {"type": "json_schema", "json_schema": schema},
            "continue_final_message": self.messages[-1].role == "assistant",
            "cap": self.max_tokens,
            "original": self,
        }
        return TranslatedChat.parse(self.passing_on(chat), self.field_names)


def _system_text(blocks: list[Json]) -> str:
    try:
        return "\n".join(part_texts(blocks))
    except ValueError as error:
        raise RequestError(f"system: {error}", "system") from None


def _blocks(content: str | list[Json]) -> list[Json]:
    return (
        [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content
    )


def _messages(turn: Turn) -> list[Json]:
    """Tool results come first in a user's turn, and each becomes a message of its own."""
    results: list[Json] = []
    calls: list[Json] = []
    parts: list[Json] = []
    thoughts: list[Any] = []
    for block in _blocks(turn.content):
        match block.get("type"):
            case "tool_result":
                result = {"tool_call_id": block.get("tool_use_id"), "content": _result(block)}
                results.append({"role": "tool", **result})
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case "thinking":
                thoughts.append(block.get("thinking"))
            case _:
                parts.append(block)
    if not all(isinstance(each, str) for each in thoughts):
        raise RequestError("a thinking block needs a string named thinking", "messages")
    reasoning = "\n".join(thoughts) or None
    own = {"role": turn.role, "content": parts, "tool_calls": calls, "reasoning_content": reasoning}
    return results + [own] * bool(parts or calls or not results)


def _result(block: Json) -> Any:
    content = block.get("content")
    if not (block.get("is_error") or block.get("status") == "failed"):
        return content
    parts = _blocks(content) if isinstance(content, str | list) else []
    return [{"type": "text", "text": "Error:"}, *parts]
