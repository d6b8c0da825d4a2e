"""Parses request bodies strictly: a field is honoured, harmless or refused, but never silently ignored."""

import gc
import re
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.field_names import FieldNames, naming_fields

Json = dict[str, Any]

_WITH_NO_PLACE_IN_A_REPLY = ("n", "diffusing", "functions", "logprobs", "prompt_logprobs")
ANY = object()  # In `Body.neutral`, it stands for every value of a field.


# The base of every request body and its parts. Unknown fields are refused, and null counts as absent.
class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """For each field, the values that change nothing. They are accepted even if the field is unsupported."""

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        # Inception's client sends its `extra_params` under this key.
        if isinstance(extra := raw.get("extra_body"), dict):
            raw = {name: value for name, value in (raw | extra).items() if name != "extra_body"}

        def is_neutral(name: str, value: Any) -> bool:
            return any(
                # `logprobs: 0` asks for something that `logprobs: false` does not.
                known is ANY
                or (known == value and isinstance(known, bool) == isinstance(value, bool))
                for known in cls.neutral.get(name, ())
            )

        def as_meant(value: Any) -> Any:
            """JSON has one type of number, so a client may send 4.0 for the integer 4."""
            is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
            return int(value) if is_whole and cls.model_config["strict"] else value

        return {
            name: as_meant(value)
            for name, value in raw.items()
            if value is not None and not is_neutral(name, value)
        }

    @classmethod
    def parse(cls, raw: Any, field_names: FieldNames | None = None) -> Self:
        """Validates decoded JSON, or raises a 400 that names the first bad field, as its caller knows it."""
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            with naming_fields(field_names or {}):
                raise _refusal(error) from None

    @property
    def field_names(self) -> FieldNames:
        """What the caller calls the fields of the chat that this body is, or becomes."""
        return {}


def _refusal(error: ValidationError) -> ApiError:
    fault = error.errors(include_input=False, include_url=False)[0]
    path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in fault["loc"])
    param = path.lstrip(".")[:200] or None
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported", "unsupported_parameter", param)
    if fault["type"] == "missing":
        return ApiError(400, f"{param} is required", "missing_required_parameter", param)
    reason = "Input should be a JSON object" if fault["type"] == "model_type" else fault["msg"]
    return ApiError(400, f"{param or 'the body'}: {reason}", "invalid_value", param)


class Echoed(Body):
    """A part of a chat's history. Clients, SDKs and proxies add keys of their own, which no model reads."""

    model_config = ConfigDict(extra="ignore")

    refused: ClassVar[tuple[str, ...]] = ()
    """Keys that change the answer on servers that support them, so they are refused rather than ignored."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_keys(cls, raw: Any) -> Any:
        for name in filter(raw.get, cls.refused) if isinstance(raw, dict) else ():
            raise invalid(f"{name} is not supported")
        return raw


class Translated(Body):
    """The body of another API. Fields that it does not declare are passed on, so ours work there too."""

    model_config = ConfigDict(extra="allow")

    @property
    def ignored_tools(self) -> list[str]:
        """The hosted tools that were offered. Agents work without them, and the reply names them."""
        return []

    def passing_on(self, translated: dict[str, Any]) -> dict[str, Any]:
        """Adds the undeclared fields to those of the translation, none of which they may replace."""
        extra = self.model_extra or {}
        for name in extra.keys() & {*translated, *_WITH_NO_PLACE_IN_A_REPLY}:
            raise ApiError(400, f"{name} is not supported", "unsupported_parameter", name)
        return extra | translated


def invalid(reason: str) -> PydanticCustomError:
    return PydanticCustomError("invalid_value", "{reason}", {"reason": reason})


MAX_DEPTH = 32
_LARGE_JSON_BYTES = 2**18


def parse_json(body: bytes | bytearray, name: str = "the body", allow_nan: bool = False) -> Any:
    """Decodes JSON, or raises a 400 whose message calls the input `name`."""
    message = f"{name} is nested more than {MAX_DEPTH} levels deep"
    too_deep = ApiError(400, message, "request_too_deep")
    # The parser holds the GIL, and five times as long if the collector keeps scanning what it has made.
    if pauses_collector := len(body) > _LARGE_JSON_BYTES and gc.isenabled():
        gc.disable()
    try:
        value = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=allow_nan)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise ApiError(400, f"{name} is not valid JSON: {error}", "invalid_json") from None
    finally:
        if pauses_collector:
            gc.enable()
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


_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([dhms]) ?"


def parse_duration(text: str) -> float | None:
    """Parses a duration such as `24h` or `1h30m` into seconds. Returns None for any other text."""
    if not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text))
