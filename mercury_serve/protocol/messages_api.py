"""The body of Anthropic's `/v1/messages`, and its translation to a chat."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from mercury_engines import RequestError
from mercury_serve.protocol.body import ANY, Echoed, Translated
from mercury_serve.protocol.items import Json
from mercury_serve.protocol.messages import MAX_MESSAGES, MAX_TOOLS
from mercury_serve.protocol.requests import TranslatedChat

# Claude Code's first system block holds a hash that changes, after which nothing could be cached.
_BILLING_HEADER = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Turn(Echoed):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class AnthropicTool(Echoed):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False


class AnthropicToolChoice(Echoed):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Echoed):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: NonNegativeInt | None = None


class OutputConfig(Echoed):
    effort: str | None = None
    format: Json | None = None


class MessagesBody(Translated):
    neutral = dict.fromkeys(
        ("cache_control", "context_management", "inference_geo", "speed"), (ANY,)
    )

    model: str
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | list[Json] = []
    max_tokens: PositiveInt | None = None
    stop_sequences: list[str] = []
    tools: list[AnthropicTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None

    def as_request(self, stored: object = None) -> TranslatedChat:
        blocks = _blocks(self.system)
        system = [each for each in blocks if not str(each.get("text")).startswith(_BILLING_HEADER)]
        messages = [{"role": "system", "content": system}] * bool(system)
        messages += (message for turn in self.messages for message in _messages(turn))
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
            ],
            "tool_choice": _TOOL_CHOICES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking_token_budget": 0
            if self.thinking.type == "disabled"
            else self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
            "response_format": schema and {"type": "json_schema", "json_schema": schema},
            "continue_final_message": self.messages[-1].role == "assistant",
            "cap": self.max_tokens,
            "original": self,
        }
        names = {"messages": "messages", "stop": "stop_sequences"}
        return TranslatedChat.parse(self.passing_on(chat), names)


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
    if not block.get("is_error"):
        return content
    parts = _blocks(content) if isinstance(content, str | list) else []
    return [{"type": "text", "text": "Error:"}, *parts]
