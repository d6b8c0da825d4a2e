"""A small streaming client for any OpenAI-style server."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from mercury_engines import MercuryError
from mercury_serve.protocol.objectives import Objectives
from mercury_serve.text.datasets import PromptRow


class ServerError(MercuryError):
    """A failed request. Reports group failures by `kind`: an HTTP status, `connection` or `stream`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Chunk:
    """One streamed event. A count is None unless the server gave it in this event."""

    text: str
    completion_tokens: int | None
    steps: int | None
    steps_by_quality: dict[str, int] | None = None
    tokens_by_quality: dict[str, int] | None = None


class Client:
    """Lists a server's models and streams its completions. `connect` makes one."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"

    async def models(self) -> dict[str, int | None]:
        """Returns each model's context length, or None where the server does not give it."""
        async with self._request("GET", "models") as response:
            listed = (await response.json(content_type=None))["data"]
            # Indexing makes an empty list count as a malformed response.
            return {str(model["id"]): model.get("max_model_len") for model in [listed[0], *listed]}

    async def first_model(self) -> str:
        return next(iter(await self.models()))

    async def stream(
        self, row: PromptRow, fields: dict[str, Any], objectives: Objectives | None = None
    ) -> AsyncIterator[Chunk]:
        """Streams the answer to `row`. Objectives are sent as headers, which other servers ignore."""
        messages = [message.model_dump(exclude_unset=True) for message in row.messages or ()]
        prompt = {"messages": messages} if messages else {"prompt": row.text}
        route = "chat/completions" if messages else "completions"
        body = prompt | fields | {"stream": True, "stream_options": {"include_usage": True}}
        headers = {
            f"x-{name}-ms": str(1000 * each)
            for name, each in (objectives or Objectives()).stated.items()
        }
        finished = False
        async with self._request("POST", route, body, headers) as response:
            async for line in response.content:
                data = line.removeprefix(b"data:").strip()
                if not line.startswith(b"data:") or data == b"[DONE]":
                    continue
                event = json.loads(data)
                if event.get("error"):
                    reason = _error_message(data.decode())
                    raise ServerError("stream", f"the stream failed: {reason}")
                choice = (event.get("choices") or [{}])[0]
                finished |= bool(choice.get("finish_reason"))
                report = event.get("denoising") or {}
                yield Chunk(
                    (choice.get("delta") or {}).get("content") or choice.get("text") or "",
                    (event.get("usage") or {}).get("completion_tokens"),
                    report.get("steps"),
                    report.get("steps_by_quality"),
                    report.get("tokens_by_quality"),
                )
        if not finished:
            raise ServerError("stream", "the stream ended before the answer did")

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._url}/{route}"
        try:
            async with await self._send(method, url, json=body, headers=headers) as response:
                if response.status != 200:
                    reason = _error_message(await response.text(errors="replace"))
                    status = str(response.status)
                    raise ServerError(status, f"{url} answered {status}: {reason}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or "timed out"
            raise ServerError("connection", f"no answer from {url}: {reason}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError("stream", f"{url} did not answer in OpenAI's format") from error

    async def _send(self, method: str, url: str, **options: Any) -> aiohttp.ClientResponse:
        """Retries if a keep-alive connection turns out closed, as llama.cpp leaves one after a stream."""
        while True:
            attempt = {"reused": False}
            try:
                return await self._session.request(
                    method, url, trace_request_ctx=attempt, **options
                )
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                if not attempt["reused"]:
                    raise


async def _note_reuse(session: aiohttp.ClientSession, context: Any, event: object) -> None:
    context.trace_request_ctx["reused"] = True


@asynccontextmanager
async def connect(url: str, api_key: str | None, timeout: float) -> AsyncIterator[Client]:
    if not url.startswith(("http://", "https://")):
        raise MercuryError(f"the URL must start with http:// or https://, unlike {url!r}")
    tracing = aiohttp.TraceConfig()
    tracing.on_connection_reuseconn.append(_note_reuse)
    async with aiohttp.ClientSession(
        trace_configs=[tracing],
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        # A limit on connections would silently throttle the arrival rate.
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=timeout),
    ) as session:
        yield Client(session, url)


def _error_message(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200]
