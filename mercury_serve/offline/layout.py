"""Turns a row's columns into its request: the prompt, from one column or a template, and any request fields."""

import ast
import json
import math
import re
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mercury_engines import MercuryError
from mercury_serve.gateway.apis.completions import CompletionRequest
from mercury_serve.offline.rows import Json, Row, RowRequest
from mercury_serve.offline.values import as_text
from mercury_serve.protocol.body import parse_json
from mercury_serve.protocol.errors import ApiError, bad_row
from mercury_serve.protocol.requests import ChatRequest
from mercury_serve.readers import Record

_PROMPTS = ("messages", "prompt")
_IDS = ("custom_id", "id")
# These fields would change no answer in a batch, so such a column is more likely the user's own data.
_NO_EFFECT = {"priority", "stream", "stream_options", "diffusing", "realtime"}
_NOT_FIELDS = _NO_EFFECT | {"prompts", "messages"}
_FIELDS = (ChatRequest.model_fields.keys() | CompletionRequest.model_fields.keys()) - _NOT_FIELDS
# Other fields (`temperature`, `order`, `model`) are everyday words, so they are data without --field-column.
_SURELY_FIELDS = {name for name in _FIELDS if "_" in name} | {"logprobs"}
_TURNS = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")  # 1.000 may be one, or a thousand.
_FLOAT_FIELDS = {
    name
    for name, each in ChatRequest.model_fields.items()
    if each.annotation in (float, float | None)
}
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]{1,2}")
_TEXT_FIELDS = {"model", "suffix", "guided_regex", "cache_salt"}
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """How plain rows become requests. The field names are stored in a batch job's manifest."""

    prompt_column: str | None = None
    keep_columns: tuple[str, ...] = ()
    field_columns: tuple[str, ...] = ()
    system: str | None = None
    raw: bool = False
    template: str | None = None

    def __post_init__(self) -> None:
        if self.template is not None and self.prompt_column:
            raise MercuryError("give --template or --prompt-column, not both")
        if self.template is not None and not (self.prompt_columns and all(self.prompt_columns)):
            raise MercuryError("--template must name columns, as in '{subject}: {body}'")
        if self.raw and self.system:
            raise MercuryError("--system is for chats, and --raw turns those off")
        for name in self.field_columns:
            if _normalise(name) not in _FIELDS:
                raise MercuryError(f"--field-column {name}: a row's request has no such field")
            if _normalise(name) in map(_normalise, self.keep_columns):
                raise MercuryError(f"{name} cannot be both a --field-column and a --keep-column")

    @cached_property
    def prompt_columns(self) -> tuple[str, ...]:
        """In lower case, all the columns of the template, or else those of which one holds the prompt."""
        if self.template is not None:
            found = (
                each[1] for each in _PLACEHOLDER.finditer(self.template) if each[1] is not None
            )
            return tuple(dict.fromkeys(name.strip().lower() for name in found))
        return (self.prompt_column.strip().lower(),) if self.prompt_column else _PROMPTS

    def require_template_columns(self, columns: Collection[str]) -> None:
        present = set(map(_normalise, columns))
        for name in self.prompt_columns if self.template else ():
            if _normalise(name) not in present:
                raise MercuryError(
                    f"--template names the column {name!r}, but the columns are {', '.join(columns)}. "
                    "To write a brace itself, double it"
                )


class RowMaker:
    """Applies a layout to rows, and notes which of their columns it took for request fields."""

    def __init__(self, layout: RowLayout) -> None:
        self.layout, kept = layout, set(map(_normalise, layout.keep_columns))
        self._ids = [name for name in _IDS if name not in kept]
        possible = _FIELDS - kept - set(map(_normalise, layout.prompt_columns))
        self._fields = possible & {*_SURELY_FIELDS, *map(_normalise, layout.field_columns)}
        self._unflagged = possible - self._fields
        self.fields_used: set[str] = set()
        self.fields_ignored: set[str] = set()
        """The columns that are named like request fields, but were left as data."""

    def row(self, record: Record) -> Row:
        line, columns, fault = record
        given = {_normalise(name): value for name, value in columns.items() if not _is_blank(value)}
        row_id = next((str(given[name]).strip() for name in self._ids if name in given), None)
        try:
            return Row(line, row_id, fault or self._request(given), columns)
        except ApiError as error:
            return Row(line, row_id, error, columns)

    def _request(self, given: Json) -> RowRequest:
        prompt = self._prompt(given)
        names = given.keys() & self._fields
        self.fields_used |= names
        self.fields_ignored |= given.keys() & self._unflagged
        body = {name: field_value(name, given[name]) for name in sorted(names)}
        if self.layout.system and "suffix" in body:
            raise bad_row(
                "--system is for chats, and a suffix makes the row a completion", "suffix"
            )
        if self.layout.raw or "suffix" in body:
            url, body["prompt"] = "/v1/completions", prompt
        else:
            turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            if self.layout.system:
                turns = [{"role": "system", "content": self.layout.system}, *turns]
            url, body["messages"] = "/v1/chat/completions", turns
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise bad_row(f"a request's field must be text, a number or JSON: {error}") from None
        return RowRequest(url, body)

    def _prompt(self, given: Json) -> Any:
        wanted = self.layout.prompt_columns
        column = next(filter(given.__contains__, map(_normalise, wanted)), None)
        if column is None:
            raise bad_row(f"the row has no {' or '.join(wanted)}", "prompt")
        if self.layout.template is None:
            return given[column] if self.layout.raw else _turns_or_text(column, given[column])

        def filled(found: re.Match[str]) -> str:
            return (
                found[0][0] if found[1] is None else as_text(given.get(_normalise(found[1]))) or ""
            )

        return _PLACEHOLDER.sub(filled, self.layout.template)


def everyday_fields(keep_columns: Iterable[str]) -> list[str]:
    """Returns the fields that need --field-column, but for those that are kept as data."""
    return sorted(_FIELDS - _SURELY_FIELDS - set(map(_normalise, keep_columns)))


def field_value(name: str, value: Any) -> Any:
    """Parses a cell. Exports write numbers, lists and objects as text, and may write integers as floats."""
    if isinstance(value, str) and name not in _TEXT_FIELDS:
        parsed = _from_cell(value.strip())
        if _THOUSANDS.fullmatch(value.strip()) and name not in _FLOAT_FIELDS:
            return value  # An integer field refuses text.
        if parsed is not None and (name != "stop" or isinstance(parsed, list)):
            value = parsed
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _turns_or_text(column: str, value: Any) -> Any:
    """Parses a list of messages that a table holds as text, so that it is not sent as a question."""
    if not isinstance(value, str):
        return value
    is_messages = column == "messages" and re.match(r"\s*\[\s*(\{|\]\s*$)", value)
    if not (is_messages or _TURNS.match(value)):
        return value
    if isinstance(turns := _from_cell(value.strip()), list):
        return turns
    if not is_messages and not value.rstrip().endswith("]"):
        return value  # This is a question that starts by quoting a list of messages.
    raise bad_row(f"{column} looks like a list of messages, but is neither JSON nor Python", column)


def _normalise(name: str) -> str:
    """Normalises a column's name, so that `Max Tokens` becomes `max_tokens`."""
    return "_".join(name.lower().replace("-", " ").split())


def _from_cell(text: str) -> Any:
    """Parses JSON, a list or dict as pandas writes it, TRUE, FALSE or a decimal comma, else gives None."""
    if text.lower() in ("true", "false") or _DECIMAL_COMMA.fullmatch(text):
        text = text.lower().replace(",", ".")
    try:
        return parse_json(text.encode())
    except ApiError:
        if not text.startswith(("[", "{")):
            return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse_json(json.dumps(ast.literal_eval(text)).encode())
    except (ApiError, SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def _is_blank(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))
