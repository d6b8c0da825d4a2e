"""Anthropic's `/v1/messages`: its body, which is translated to a chat, and its replies and errors."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator
from pydantic_core import from_json

from mercury_engines import RequestError
from mercury_serve.gateway.apis.chat import TranslatedHandler
from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.post import Post
from mercury_serve.gateway.core.reply import Reply, Usage
from mercury_serve.gateway.generation.blocks import AnswerBlock, BlockReply
from mercury_serve.protocol.body import ANY, Echoed, Json, Translated, invalid
from mercury_serve.protocol.content import texts_in
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.field_names import FieldNames
from mercury_serve.protocol.messages import MAX_AGENT_TOOLS, MAX_MESSAGES
from mercury_serve.protocol.replica import TokenLogprob
from mercury_serve.protocol.requests import TranslatedChat
from mercury_serve.text.prompts import Prompt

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
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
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

    def as_chat(self) -> TranslatedChat:
        blocks = _blocks(self.system)
        system = [each for each in blocks if not str(each.get("text")).startswith(_BILLING_HEADER)]
        instructions = "\n".join(texts_in(system, "system"))
        messages = [{"role": "system", "content": instructions}] if system else []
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
        }
        return TranslatedChat.parse(self.passing_on(chat), self.field_names)


def _blocks(content: str | list[Json]) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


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
    return [*results, own] if parts or calls or not results else results


def _result(block: Json) -> Any:
    content = block.get("content")
    if not (block.get("is_error") or block.get("status") == "failed"):
        return content
    parts = _blocks(content) if isinstance(content, str | list) else []
    return [{"type": "text", "text": "Error:"}, *parts]


class MessagesHandler(TranslatedHandler[MessagesBody]):
    body_type = MessagesBody

    def reply(self, model: ModelFront, prompts: list[Prompt]) -> Reply:
        return MessagesReply(model, prompts[0], self)

    @staticmethod
    def error_body(error: ApiError) -> Json:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        kind, message = _ERROR_TYPES.get(error.status, usual), error.message
        # Claude Code shortens its conversation when it reads these words.
        if error.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"
        return {
            "type": "error",
            "error": error.body()["error"] | {"type": kind, "message": message},
        }

    @staticmethod
    def read_usage(usage: Json) -> Json | None:
        if (cached := usage.get("cache_read_input_tokens")) is None:
            return None
        return Usage(usage["input_tokens"] + cached, cached, usage["output_tokens"]).as_chat()


async def count_tokens(post: Post) -> Json:
    handler, size = await MessagesHandler.receive(post)
    return {"input_tokens": await handler.num_tokens(post, size)}


class MessagesReply(BlockReply):
    id_prefix = "msg_"

    def __init__(self, model: ModelFront, prompt: Prompt, handler: MessagesHandler) -> None:
        super().__init__(model, prompt.num_tokens, handler.extra_fields(prompt))
        self._max_tokens = handler.original.max_tokens
        self._context = model.text.limits.max_model_len

    def whole(self) -> Json:
        content = list(map(_content, self.blocks))
        return self._message() | {"content": content} | self._stop() | self.own_fields()

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [MessagesHandler.error_body(error)]

    def _started(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def _still_working(self) -> Json:
        return {"type": "ping"}

    def _opened(self, block: AnswerBlock) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        ]

    def _extended(
        self, block: AnswerBlock, text: str, scores: Sequence[TokenLogprob]
    ) -> list[Json]:
        kind, name = _DELTAS[block.kind]
        delta = {"type": kind, name: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def _closed(self, block: AnswerBlock) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def closing_chunks(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [last | self.own_fields(), {"type": "message_stop"}]

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reason, found = _STOP_REASONS[self.answer.finish_reason or "stop"], self.answer.stop_string
        is_full = self.usage().total >= self._context
        if reason == "max_tokens" and is_full and self.answer.completion_tokens != self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": "stop_sequence" if found else reason, "stop_sequence": found}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that came from the cache."""
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        }


def _content(block: AnswerBlock) -> Json:
    if block.call:
        arguments = {}
        with suppress(ValueError):  # A call that the token limit cut keeps its finished arguments.
            arguments = from_json(block.text, allow_partial=True, allow_inf_nan=False)
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
