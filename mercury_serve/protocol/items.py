"""The items in which OpenAI's Responses API and Decisions API hold a conversation, as chat messages."""

from collections.abc import Sequence
from typing import Any

from mercury_engines import RequestError
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.content import texts_in
from mercury_serve.protocol.messages import MAX_MESSAGES


def as_items(given: str | Sequence[Json]) -> list[Json]:
    """Returns the items in OpenAI's full form, with only the keys that the model reads."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    require_few(len(items))
    return [as_item(item, index) for index, item in enumerate(items)]


def require_few(num_items: int) -> None:
    if num_items > MAX_MESSAGES:
        raise RequestError(f"a conversation may have {MAX_MESSAGES} items at most", "input")


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}


def as_item(item: Json, index: int = 0) -> Json:
    if is_reference(item):
        return {"type": "item_reference", "id": str(item.get("id"))}
    match item.get("type") or "message":
        case "message":
            role = item.get("role")
            kind = "output_text" if role == "assistant" else "input_text"
            return {"type": "message", "role": role, "content": _parts(item.get("content"), kind)}
        case "function_call":
            own = {name: item.get(name) for name in ("call_id", "name", "arguments")}
            namespace = {"namespace": item["namespace"]} if item.get("namespace") else {}
            return {"type": "function_call", **own, **namespace}
        case "custom_tool_call":
            own = {name: item.get(name) for name in ("call_id", "name", "input")}
            return {"type": "custom_tool_call", **own}
        case ("function_call_output" | "custom_tool_call_output") as kind:
            output = item.get("output")
            output = _parts(output, "input_text") if isinstance(output, list) else output
            return {"type": kind, "call_id": item.get("call_id"), "output": output}
        case "reasoning":
            content = [{"type": "reasoning_text", "text": _reasoning_text(item)}]
            return {"type": "reasoning", "summary": [], "content": content}
        case kind:
            message = f"items of type {str(kind)!r:.40} are not supported"
            raise RequestError(message, f"input[{index}].type", "unsupported_parameter")


def _parts(content: Any, kind: str) -> Any:
    """What is neither text nor a list is left for the chat's message to refuse."""
    if not isinstance(content, str | list):
        return content
    if content == "":
        return []
    texts = [content] if isinstance(content, str) else texts_in(content, "input")
    required: Json = {"annotations": []} if kind == "output_text" else {}
    return [{"type": kind, "text": text, **required} for text in texts]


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

    for item in items:
        match item["type"]:
            case "message" if item["role"] == "assistant":
                assistant("content", "tool_calls")["content"] = item["content"]
            case "message":
                messages.append({"role": item["role"], "content": item["content"]})
            case "function_call" | "custom_tool_call":
                arguments = item["arguments"] if "arguments" in item else {"input": item["input"]}
                function = {"name": qualified_name(item), "arguments": arguments}
                call = {"id": item["call_id"], "function": function}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = {"tool_call_id": item["call_id"], "content": item["output"]}
                messages.append({"role": "tool", **result})
            case "reasoning":
                if text := _reasoning_text(item):
                    thinking = assistant("content", "tool_calls")
                    earlier = thinking.get("reasoning_content")
                    thinking["reasoning_content"] = f"{earlier}\n{text}" if earlier else text
            case _:
                message = "an item_reference needs a stored response, and none can be read here"
                raise RequestError(message, "input", "unsupported_parameter")
    return messages


def _reasoning_text(item: Json) -> str:
    parts = item.get("content") or item.get("summary")
    texts = (
        (part.get("text") for part in parts if isinstance(part, dict))
        if isinstance(parts, list)
        else ()
    )
    return "\n".join(text for text in texts if isinstance(text, str))
