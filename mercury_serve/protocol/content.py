"""The text that a model reads for each part of a message, in any of the APIs' shapes."""

from base64 import b64decode
from typing import Any

from mercury_engines import RequestError
from mercury_serve.protocol.body import invalid

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "tool_reference": "tool_name",
}
_REASONING = ("thinking", "redacted_thinking", "reasoning")


def joined_text(content: Any) -> Any:
    """Joins a list of parts. Anything else is left for its field to check."""
    return "\n".join(part_texts(content)) if isinstance(content, list) else content


def part_texts(parts: list[Any]) -> list[str]:
    """Returns the text of each part but the reasoning, which `reasoning_in` finds."""
    return [_text_of(part) for part in parts if _kind(part) not in _REASONING]


def texts_in(parts: list[Any], param: str) -> list[str]:
    """Returns `part_texts` outside a validator, where the error must name the field itself."""
    try:
        return part_texts(parts)
    except ValueError as error:
        raise RequestError(f"{param}: {error}", param) from None


def reasoning_in(content: Any) -> str:
    parts = content if isinstance(content, list) else []
    thoughts = (part for part in parts if _kind(part) in _REASONING)
    texts = (part.get(part["type"]) or part.get("text") for part in thoughts)
    return "\n".join(text for text in texts if isinstance(text, str))


def _kind(part: Any) -> str | None:
    return str(part.get("type")) if isinstance(part, dict) else None


def _text_of(part: Any) -> str:
    if (kind := _kind(part)) in _TEXT_KEYS:
        text = part.get(_TEXT_KEYS[kind])
        if not isinstance(text, str):
            raise invalid(f"a {kind} part needs a string named {_TEXT_KEYS[kind]}")
        return text
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _headed(text, part.get("title"), part.get("context"))
        case {"type": "document", "source": {"type": "content", "content": str() | list() as own}}:
            return _headed(joined_text(own), part.get("title"), part.get("context"))
        case {"type": "search_result", "content": list(own)}:
            return _headed(joined_text(own), part.get("title"), part.get("source"))
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            return _headed(_file_text(file.get("file_data")), file.get("filename"))
    raise invalid(f"parts of type {kind!r:.40} are supported only if they hold nothing but text")


def _headed(text: str, *headings: Any) -> str:
    return "\n".join([*(each for each in headings if each and isinstance(each, str)), text])


def _file_text(url: Any) -> str:
    media_type, is_base64, data = str(url).partition(";base64,")
    if not (is_base64 and media_type.startswith(("data:text/", "data:application/json"))):
        raise invalid("a file is supported only as file_data with a text type, in a base64 URL")
    try:
        return b64decode(data).decode("utf-8-sig")
    except ValueError:
        raise invalid("a file's file_data must be UTF-8 text, in base64") from None
