"""`mercury bench`"""

import asyncio
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mercury_engines import MercuryError
from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display, show
from mercury_serve.text.datasets import Row, read_rows, starter_prompts


def bench(
    address: Annotated[
        str, Argument(help="Any OpenAI-style server.", metavar="[URL]")
    ] = "http://127.0.0.1:8000",
    url: Annotated[str | None, Option(help="The same as URL.")] = None,
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    data: Annotated[
        Path | None, Option(help="Prompts, reused if too few. Default: built-in questions.")
    ] = None,
    requests: Annotated[int, Option("--requests", "--limit", min=1, help="How many to time.")] = 32,
    concurrency: Annotated[
        int | None, Option(min=1, help="Clients that each wait for their answer. Default: 1.")
    ] = None,
    rate: Annotated[
        float | None, Option(min=0.001, help="Instead: Poisson arrivals a second.")
    ] = None,
    max_tokens: options.MaxTokens = 64,
    temperature: options.Temperature = 0.0,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Make every answer full length.")
    ] = False,
    warmup: Annotated[
        int, Option(min=0, help="Untimed requests first, from the end of the data.")
    ] = 1,
    seed: Annotated[int, Option(help="Fixes the arrival times.")] = 0,
    timeout: Annotated[float, Option(min=0.001, help="Seconds allowed for each request.")] = 600.0,
    api_key: options.ClientKey = None,
    as_json: options.Json = False,
) -> None:
    """Load a server, and report latency percentiles and tokens a second."""
    from mercury_serve.bench import load
    from mercury_serve.bench.client import connect
    from mercury_serve.bench.report import summarise

    if concurrency and rate:
        raise MercuryError("give --concurrency or --rate, not both")
    rows = read_rows(data) if data else [Row.asking(prompt) for prompt in starter_prompts()]
    timed = list(islice(cycle(rows), requests))
    fields: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if ignore_eos:  # Sent only when asked for, since OpenAI's own servers refuse it.
        fields["ignore_eos"] = True

    async def run() -> tuple[list[load.Sample], float]:
        async with connect(url or address, api_key, timeout) as client:
            fields["model"] = model or await client.first_model()
            request = partial(load.timed_request, client, fields)
            await load.at_concurrency(request, list(islice(cycle(reversed(rows)), warmup)), 1)
            done = 0

            async def send(row: Row, due: float) -> load.Sample:
                nonlocal done
                sample = await request(row, due)
                progress("Requests", done := done + 1, requests)
                return sample

            started = time.perf_counter()
            samples = await (
                load.at_rate(send, timed, rate, seed)
                if rate
                else load.at_concurrency(send, timed, concurrency or 1)
            )
            return samples, time.perf_counter() - started

    with progress_display() as progress:
        samples, seconds = asyncio.run(run())
    shape = {"rate": rate} if rate else {"concurrency": concurrency or 1}
    show({"model": fields["model"]} | shape | summarise(samples, seconds), as_json)
    errors = [sample.error for sample in samples if sample.error]
    if errors:
        note(f"{len(errors)} requests failed. The first: {errors[0]}")
    if len(errors) == len(samples):
        raise typer.Exit(1)
