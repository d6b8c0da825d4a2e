"""Where `mercury chat` gets its answers: a model in this process, or a server."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mercury_serve.cli.output import progress_display
from mercury_serve.config import Settings
from mercury_serve.protocol.messages import Message
from mercury_serve.text.datasets import PromptRow

_TIMEOUT_SECONDS = 3600.0


@dataclass(frozen=True)
class Frame:
    """One update of the display: the newly committed text, and the draft that follows it."""

    text: str
    draft: str = ""
    tokens: int | None = None
    steps: int | None = None


Source = Callable[[Sequence[Message]], AsyncIterator[Frame]]


@contextmanager
def in_process(settings: Settings, fields: dict[str, Any]) -> Iterator[Source]:
    from mercury_serve.gateway.apis.chat import ChatHandler
    from mercury_serve.gateway.core.models import ModelFront
    from mercury_serve.replica.loading import load_engine, start_async_engine
    from mercury_serve.text.model_text import ModelText

    text = ModelText.load(settings)
    with progress_display() as progress:
        async_engine = start_async_engine(load_engine(settings, text, progress), settings, text)
    model = ModelFront(settings, text)
    fields = fields | {"stream": True, "diffusing": True}

    async def answer(messages: Sequence[Message]) -> AsyncIterator[Frame]:
        handler = ChatHandler.parse(fields | {"model": settings.name, "messages": list(messages)})
        async for delta in handler.group(model, None, time.time()).run(async_engine):
            steps = sum(delta.stats.steps_by_quality.values())
            yield Frame(
                delta.reasoning + delta.content, delta.draft, delta.completion_tokens, steps
            )

    try:
        yield answer
    finally:
        async_engine.close()


@contextmanager
def remote(
    url: str, api_key: str | None, model: str | None, fields: dict[str, Any]
) -> Iterator[Source]:
    from mercury_serve.bench.client import connect

    async def answer(messages: Sequence[Message]) -> AsyncIterator[Frame]:
        async with connect(url, api_key, _TIMEOUT_SECONDS) as client:
            name = model or await client.first_model()
            async for chunk in client.stream(PromptRow(tuple(messages)), fields | {"model": name}):
                yield Frame(chunk.text, "", chunk.completion_tokens, chunk.steps)

    yield answer
