"""Configures a serving process's log: its destination, and text or JSON lines."""

import json
import logging
import sys
from datetime import UTC, datetime

from mercury_serve.config import Settings
from mercury_serve.protocol.context import current_context

REQUESTS = logging.getLogger("mercury_serve.requests")
"""Logs one line for each HTTP request, with its fields in the record's `facts`."""


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object, with the ids of the request that it belongs to."""

    def format(self, record: logging.LogRecord) -> str:
        context = current_context()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": getattr(record, "request_id", context.id),
            "trace_id": context.trace_id,
            **getattr(record, "facts", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def configure_logs(settings: Settings) -> None:
    # Ray Serve replaces `sys.stderr` with a logger of its own, whose level would drop these lines.
    handler: logging.Handler = logging.StreamHandler(sys.__stderr__)
    failure = None
    if settings.log_file:
        try:
            handler = logging.FileHandler(settings.log_file.expanduser(), encoding="utf-8")
        except OSError as error:
            failure = error.strerror
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter())
        REQUESTS.setLevel(logging.INFO)
    logging.basicConfig(handlers=[handler], format="%(message)s", force=True)
    if failure:
        logging.getLogger(__name__).warning("Cannot log to %s: %s", settings.log_file, failure)
