"""The errors that the service returns, in the shape that OpenAI's clients expect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mercury_engines import RequestError


@dataclass
class ApiError(Exception):
    """A refusal or failure with its HTTP status. It can be pickled, so a replica can raise it to a gateway."""

    status: int
    message: str
    code: str
    param: str | None = None
    retry_seconds: float = 1.0

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, self.message, self.code, self.param, self.retry_seconds)

    @classmethod
    def of(cls, error: RequestError) -> "ApiError":
        return cls(400, str(error), error.code, error.param)

    def as_request_error(self) -> RequestError:
        """For callers in Python, whose documented error this is."""
        return RequestError(self.message, self.param, self.code)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(max(1, math.ceil(self.retry_seconds)))}
        challenge = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        # OpenAI's clients retry a 409 and every 5xx, unless they are told that it cannot help.
        return challenge | ({} if self.code == "server_error" else {"x-should-retry": "false"})


def unknown_model(name: str, known: Sequence[str]) -> ApiError:
    names = ", ".join(map(repr, known))
    message = f"the model {name[:200]!r} does not exist; this server has {names}"
    return ApiError(404, message, "model_not_found", "model")


def overloaded() -> ApiError:
    return ApiError(429, "the queue is full; retry shortly", "overloaded")


def deadline_unreachable(retry_seconds: float) -> ApiError:
    message = (
        "this request cannot meet its deadline or latency objectives now; retry, or allow more time"
    )
    return ApiError(429, message, "deadline_unreachable", None, retry_seconds)


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", "shutting_down")


def replica_lost() -> ApiError:
    return ApiError(503, "the replica that held this request is gone; retry", "replica_lost")


def engine_stalled() -> ApiError:
    return ApiError(503, "the model has stopped making progress", "engine_stalled")


def not_ready() -> ApiError:
    return ApiError(503, "no replica is ready", "not_ready")


def internal_error() -> ApiError:
    return ApiError(500, "the server failed on this request; its log has the cause", "server_error")


def bad_row(message: str, param: str | None = None, code: str = "invalid_row") -> ApiError:
    return ApiError(400, message, code, param)
