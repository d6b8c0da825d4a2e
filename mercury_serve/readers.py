"""Reads a text file line by line, and OpenAI's batch rows from it, in bounded memory."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO, Any

from mercury_engines import MercuryError
from mercury_serve.batch.rows import Row, RowRequest, bad_row
from mercury_serve.protocol.body import parse_json
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.requests import ROUTES

_LONGEST_ID = 512
_PACKED = (b"PK\x03\x04", b"\x1f\x8b")


def lines_of(
    file: "io.BufferedReader[Any]", longest: int, encoding: str | None = None
) -> Iterator[str | ApiError]:
    """With their endings. Bytes that are not in the encoding come as lone surrogates; `readable` finds them."""
    head = file.peek(4)[:4]
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if (b"\0" in head and not (is_wide or encoding)) or head.startswith(_PACKED):
        raise MercuryError(
            "the file is compressed, a workbook, or UTF-16 without a byte-order mark; save it as UTF-8"
        )
    if encoding is None or head.startswith(codecs.BOM_UTF8):
        encoding = "utf-16" if is_wide else "utf-8-sig"
    errors = "surrogatepass" if is_wide else "surrogateescape"
    try:
        with io.TextIOWrapper(file, encoding, errors, newline="") as text:
            yield from _bounded(text, longest)
    except UnicodeError as error:
        raise MercuryError(f"the file cannot be read as {encoding}: {error}") from None


def _bounded(text: IO[str], longest: int) -> Iterator[str | ApiError]:
    while line := text.readline(longest):
        if len(line) < longest or line[-1] in "\r\n":
            yield line
            continue
        while (rest := text.readline(longest)) and rest[-1] not in "\r\n":
            pass
        yield bad_row(f"the row is longer than {longest} characters", code="request_too_large")


def readable(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise bad_row("the row is not UTF-8; save the file as UTF-8") from None


def objects_of(lines: Iterator[str | ApiError]) -> Iterator[tuple[int, dict[str, Any] | ApiError]]:
    """JSON Lines, by line number. Empty lines are passed over."""
    for number, line in enumerate(lines, 1):
        if isinstance(line, ApiError):
            yield number, line
        elif number == 1 and re.match(r"\s*\[\s*(\{|$)", line):
            raise MercuryError(
                "the file is one JSON array; put each row on a line of its own, with no commas between"
            )
        elif line.strip():
            try:
                value = parse_json(readable(line.strip()), "the row", allow_nan=True)
            except ApiError as error:
                value = error
            is_usable = isinstance(value, dict | ApiError)
            yield number, value if is_usable else bad_row("each line must be one JSON object")


def openai_row(line: int, raw: dict[str, Any] | ApiError, endpoint: str | None = None) -> Row:
    if isinstance(raw, ApiError):
        return Row(line, None, raw, {"custom_id": None})
    fields = {name.strip().lower(): value for name, value in raw.items()}
    custom_id, url = fields.get("custom_id"), fields.get("url")
    custom_id = str(custom_id) if type(custom_id) is int else custom_id
    urls = [endpoint] if endpoint else list(ROUTES)
    request: RowRequest | ApiError
    if not (
        isinstance(custom_id, str) and 0 < len(custom_id) <= _LONGEST_ID and "\0" not in custom_id
    ):
        custom_id = None
        request = bad_row(
            f"custom_id must be a string of 1 to {_LONGEST_ID} characters", "custom_id"
        )
    elif str(fields.get("method", "POST")).upper() != "POST":
        request = bad_row("method must be POST", "method")
    elif url not in urls:
        request = bad_row(f"url must be {' or '.join(urls)}", "url", "invalid_url")
    elif not isinstance(fields.get("body"), dict):
        request = bad_row("body must be a JSON object", "body")
    else:
        request = RowRequest(str(url), fields["body"])
    return Row(line, custom_id, request, {"custom_id": custom_id})
