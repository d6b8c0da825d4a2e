"""Configures a serving process's log: its destination, and text or JSON lines."""

import logging
import sys

from mercury_serve.config import Settings
from mercury_serve.json_output import json_line, wrap_output
from mercury_serve.protocol.context import current_context

logger = logging.getLogger(__name__)

REQUESTS = logging.getLogger("mercury_serve.requests")
"""Logs one line for each HTTP request, with its fields in the record's `facts`."""


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object, with the ids of the request that it belongs to."""

    def format(self, record: logging.LogRecord) -> str:
        context = current_context()
        more = {
            "request_id": getattr(record, "request_id", context.id),
            "trace_id": context.trace_id,
            **getattr(record, "facts", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        level = record.levelname.lower()
        return json_line(record.created, level, record.name, record.getMessage(), **more)


def print_only_json() -> None:
    """Makes all the output of this process and its children JSON, unless a caller has replaced the streams."""
    if sys.stderr is not sys.__stderr__:
        return
    wrap_output()
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: logger.critical("The server failed", exc_info=error)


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
        logger.warning("Cannot log to %s: %s", settings.log_file, failure)
