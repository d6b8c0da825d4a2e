"""Parses a request's JSON within a limit of depth."""

from typing import Any

from pydantic_core import from_json

from mercury_serve.protocol.errors import ApiError

MAX_DEPTH = 32


def parse_json(body: bytes | bytearray, name: str = "the body", allow_nan: bool = False) -> Any:
    too_deep = ApiError(
        400, f"{name} is nested more than {MAX_DEPTH} levels deep", "request_too_deep"
    )
    try:
        value = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=allow_nan)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise ApiError(400, f"{name} is not valid JSON: {error}", "invalid_json") from None
    if _is_deeper(value, MAX_DEPTH):
        raise too_deep
    return value


def _is_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)
