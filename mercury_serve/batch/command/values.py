"""The values of a table's cells as text and as JSON."""

import base64
import json
import math
from typing import Any


def as_text(value: Any) -> str | None:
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
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str | int) else str(value)
