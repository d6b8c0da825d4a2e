"""`mercury chat`: a terminal client that shows an answer as it is denoised."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from rich.live import Live
from rich.text import Text
from typer import Argument, Option

from mercury_engines import MercuryError
from mercury_serve.cli import options
from mercury_serve.cli.chat.sources import Frame, Source, in_process, remote
from mercury_serve.cli.output import note, printable
from mercury_serve.config import load_settings
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.messages import Message


@options.settings("backend device precision method token_editing", before="api_key")
def chat(
    prompt: Annotated[
        str | None, Argument(help="Answer this and exit. Default: a conversation, or piped text.")
    ] = None,
    model: Annotated[
        str | None, Option(help="Default: mercury-mini, or the server's first model.")
    ] = None,
    url: Annotated[
        str | None, Option(help="Use this server instead of loading the model here.")
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: options.MaxTokens = 256,
    temperature: options.Temperature = 0.0,
    api_key: options.ClientKey = None,
    **flags: Any,
) -> None:
    """Chat in the terminal. The latest step's tokens are highlighted, and unsettled drafts are dim."""
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read()
    if prompt is not None and not prompt.strip():
        raise MercuryError("the prompt is empty")
    if url and (given := [name for name, value in flags.items() if value is not None]):
        flag = given[0].replace("_", "-")
        raise MercuryError(f"--{flag} is the server's to choose; drop it or --url")
    fields: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    history = [_message("system", system)] if system else []
    if url:
        source_context = remote(url, api_key, model, fields)
    else:
        source_context = in_process(load_settings(flags | {"model": model}).only_model(), fields)
    with source_context as source:
        if prompt is None:
            _converse(source, history)
        else:
            asyncio.run(_show(source([*history, _message("user", prompt)])))


def _message(role: str, typed: str) -> Message:
    # Bytes that the terminal's encoding could not read arrive as lone surrogates.
    return Message.parse({"role": role, "content": typed.encode(errors="replace").decode()})


def _converse(source: Source, history: list[Message]) -> None:
    note("Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    while True:
        try:
            question = _message("user", input("> "))
        except EOFError:
            return
        if not question.content.strip():
            continue
        try:
            answer = asyncio.run(_show(source([*history, question])))
        except (MercuryError, ApiError) as error:
            note(f"error: {error}")
        except KeyboardInterrupt:
            note("Stopped.")
        else:
            history += [question, _message("assistant", answer)]


async def _show(frames: AsyncIterator[Frame]) -> str:
    started, answer, tokens, steps = time.perf_counter(), "", None, None
    with _display() as draw:
        async for frame in frames:
            draw(frame)
            answer += frame.text
            tokens, steps = frame.tokens or tokens, frame.steps or steps
    if tokens and steps:
        rate = tokens / (time.perf_counter() - started)
        per_step = tokens / steps
        note(f"[{tokens} tokens in {steps} steps: {per_step:.2f} a step, {rate:.0f} a second]")
    return answer


@contextmanager
def _display() -> Iterator[Callable[[Frame], None]]:
    if not sys.stdout.isatty():
        yield lambda frame: print(printable(frame.text), end="", flush=True)
        print()
        return
    line = ""  # Finished lines scroll away, so only the unfinished one is redrawn.
    with Live(auto_refresh=False) as live:

        def draw(frame: Frame) -> None:
            nonlocal line
            *finished, fresh = printable(frame.text).split("\n")
            for ending in finished:
                live.console.print(Text(line + ending))
                line = ""
            drafts = printable(frame.draft).replace("\n", " ")
            live.update(Text.assemble(line, (fresh, "bold cyan"), (drafts, "dim")), refresh=True)
            line += fresh

        try:
            yield draw
        finally:
            live.update(Text(line))
