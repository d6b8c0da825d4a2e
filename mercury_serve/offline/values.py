"""The values of a table's cells as text and as JSON."""

import base64
import json
import math
from decimal import Decimal
from typing import Any


def as_text(value: Any) -> str | None:
    if isinstance(value, Decimal) or (isinstance(value, float) and math.isinf(value)):
        return format(value, "f")
    plain = jsonable(value)
    return plain if isinstance(plain, str | None) else json.dumps(plain, ensure_ascii=False)


def jsonable(value: Any) -> Any:
    """Converts a value to one that JSON can hold. Parquet also has dates, decimals, bytes and NaN."""
    if isinstance(value, dict):
        return {str(name): jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Decimal):
        return as_number(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str | int) else str(value)


def as_number(value: Decimal) -> int | float | str:
    """A decimal with more digits than a float has is text, so that it loses none."""
    if value.as_tuple().exponent == 0:
        return int(value)
    return float(value) if Decimal(repr(float(value))) == value else format(value, "f")
