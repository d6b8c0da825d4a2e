"""The items in which OpenAI's Responses API and Decisions API hold a conversation, as chat messages."""

from collections.abc import Sequence
from typing import Any

from mercury_engines import RequestError

Json = dict[str, Any]


def as_items(given: str | Sequence[Json]) -> list[Json]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)


def qualified_name(call: Json) -> Any:
    """Returns the name under which the model knows a function, which may be in a namespace."""
    return f"{call['namespace']}.{call.get('name')}" if call.get("namespace") else call.get("name")


def as_messages(items: Sequence[Json]) -> list[Json]:
    """An assistant's reasoning, text and calls are items of their own, and become one message."""
    messages: list[Json] = []

    def assistant(*unless_it_has: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                assistant("content", "tool_calls")["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call":
                function = {"name": qualified_name(item), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "function": function}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case "reasoning":
                if text := _reasoning_text(item):
                    assistant("content", "tool_calls")["reasoning_content"] = text
            case kind:
                message = f"items of type {str(kind)!r:.40} are not supported"
                raise RequestError(message, f"input[{index}].type", "unsupported_parameter")
    return messages


def _reasoning_text(item: Json) -> str:
    parts = item.get("content") or item.get("summary")
    texts = (
        (part.get("text") for part in parts if isinstance(part, dict))
        if isinstance(parts, list)
        else ()
    )
    return "\n".join(text for text in texts if isinstance(text, str))
