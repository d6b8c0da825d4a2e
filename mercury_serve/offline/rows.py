"""A row of a batch job: its request, its outcome, and OpenAI's JSON Lines format for both."""

import json
import uuid
import zlib
from typing import Any, NamedTuple

from mercury_serve.gateway.apis.table import APIS
from mercury_serve.protocol.errors import ApiError, bad_row

Json = dict[str, Any]

_MAX_ID = 512  # In characters.
_PROMPT_FIELDS = (
    "model",
    "tools",
    "questions",
    "instructions",
    "system",
    "messages",
    "prompt",
    "input",
)
_PREFIX_BYTES = (96, 256, 1024, 4096)  # These lengths include the JSON around the text.


class RowRequest(NamedTuple):
    """The route and the JSON body of one row's request."""

    url: str
    body: Json

    def prefix_key(self) -> str:
        """Returns a sort key that groups rows for the prefix cache, and shuffles unrelated rows."""
        start = list(filter(None, map(self.body.get, _PROMPT_FIELDS)))
        text = json.dumps(start, ensure_ascii=False).encode(errors="replace")
        return "".join(f"{zlib.crc32(text[:length]):08x}" for length in _PREFIX_BYTES)


class Row(NamedTuple):
    """One row of the input. If the row is invalid, `request` holds the error."""

    line: int
    """The line number or, in a Parquet file, the row number."""
    id: str | None
    request: RowRequest | ApiError
    columns: Json
    """The user's own columns, which are written beside the answer."""
    part: str = ""
    """The name of its file, if the input has several."""

    @property
    def place(self) -> str:
        return f"{self.part}, line {self.line}" if self.part else f"line {self.line}"


class Outcome(NamedTuple):
    """The HTTP status and the response body with which a row ended."""

    status: int
    body: Json

    @classmethod
    def of(cls, error: ApiError) -> "Outcome":
        return cls(error.status, error.body())

    @classmethod
    def decode(cls, text: str) -> "Outcome":
        return cls(*json.loads(text))

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @property
    def failed(self) -> bool:
        return self.status != 200

    @property
    def may_be_retried(self) -> bool:
        """Whether the row failed through the server's fault rather than its own."""
        return self.status >= 500 or self.status == 429

    @property
    def usage(self) -> Json:
        """The usage under the chat route's names, whichever route answered."""
        usage: Json = self.body.get("usage", {})
        return next(filter(None, (api.read_usage(usage) for api in APIS.values())), usage)

    def error(self, line: int) -> Json | None:
        if not self.failed:
            return None
        error = self.body["error"]
        message = f"line {line}: {error['message']}"
        return {"code": error["code"], "message": message, "param": error["param"], "line": line}

    def as_openai(self, custom_id: str | None, line: int) -> Json:
        request_id = self.body.get("id") or f"req_{uuid.uuid4().hex}"
        return {
            "id": f"batch_req_{request_id.rpartition('-')[2].removeprefix('req_')}",
            "custom_id": custom_id,
            "response": {"status_code": self.status, "request_id": request_id, "body": self.body},
            "error": self.error(line),
        }


def openai_row(line: int, raw: dict[str, Any] | ApiError, endpoint: str | None = None) -> Row:
    """Validates one line of OpenAI's batch format. If `endpoint` is given, no other URL is accepted."""
    if isinstance(raw, ApiError):
        return Row(line, None, raw, {"custom_id": None})
    fields = {name.strip().lower(): value for name, value in raw.items()}
    custom_id, url = fields.get("custom_id"), fields.get("url")
    custom_id = str(custom_id) if type(custom_id) is int else custom_id
    urls = [endpoint] if endpoint else list(APIS)
    request: RowRequest | ApiError
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _MAX_ID or "\0" in custom_id:
        custom_id = None
        request = bad_row(f"custom_id must be a string of 1 to {_MAX_ID} characters", "custom_id")
    elif str(fields.get("method", "POST")).upper() != "POST":
        request = bad_row("method must be POST", "method")
    elif url not in urls:
        request = bad_row(f"url must be {' or '.join(urls)}", "url", "invalid_url")
    elif not isinstance(fields.get("body"), dict):
        request = bad_row("body must be a JSON object", "body")
    else:
        request = RowRequest(str(url), fields["body"])
    return Row(line, custom_id, request, {"custom_id": custom_id})
