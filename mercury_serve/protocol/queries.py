"""Reads the parameters of the store's routes, which come as text in a query or a form."""

import re
from collections.abc import Mapping

from mercury_serve.protocol.errors import ApiError


def whole_number(text: object, name: str, default: int, maximum: int) -> int:
    if text is None:
        return default
    if isinstance(text, str) and re.fullmatch("[0-9]{1,11}", text) and 1 <= int(text) <= maximum:
        return int(text)
    raise invalid_value(f"{name} must be a whole number from 1 to {maximum}", name)


def is_newest_first(query: Mapping[str, str]) -> bool:
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise invalid_value("order must be asc or desc", "order")
    return order == "desc"


def invalid_value(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, "invalid_value", param)
