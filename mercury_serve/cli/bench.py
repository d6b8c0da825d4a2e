"""`mercury bench`: a load generator for any OpenAI-style server."""

import asyncio
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mercury_engines import MercuryError
from mercury_engines.sampling import Quality
from mercury_serve.cli import options
from mercury_serve.cli.output import note, progress_display, show
from mercury_serve.protocol.objectives import Objectives
from mercury_serve.text.datasets import PromptRow, read_rows, starter_prompts


def bench(
    address: Annotated[
        str, Argument(help="Any OpenAI-style server.", metavar="[URL]")
    ] = "http://127.0.0.1:8000",
    url: Annotated[str | None, Option(help="The same as URL.")] = None,
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    data: Annotated[
        Path | None, Option(help="Prompts, reused if too few. Default: built-in questions.")
    ] = None,
    requests: Annotated[
        int | None,
        Option(
            "--requests",
            "--limit",
            min=1,
            help="How many to time. Default: 32, or the whole trace.",
        ),
    ] = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="Clients that each wait for their answer. Default: 1.")
    ] = None,
    rate: Annotated[
        float | None, Option(min=0.001, help="Instead: Poisson arrivals a second.")
    ] = None,
    burst: Annotated[
        float | None, Option(min=0.001, help="Multiplies --rate during a burst.")
    ] = None,
    burst_start: Annotated[float, Option(min=0, help="Seconds before the burst.")] = 10.0,
    burst_seconds: Annotated[float, Option(min=0, help="How long it lasts.")] = 10.0,
    trace: Annotated[
        Path | None, Option(help="Instead: replay a CSV's arrival times and lengths.")
    ] = None,
    speed: Annotated[
        float, Option(min=0.001, help="Replay the trace this many times as fast.")
    ] = 1.0,
    deadline_ms: Annotated[float | None, Option(min=0.001, help="For each request.")] = None,
    ttft_ms: options.Ttft = None,
    tpot_ms: options.Tpot = None,
    send_deadline: Annotated[
        bool, Option(help="If not, the server is only judged by those three.")
    ] = True,
    quality: Annotated[Quality | None, Option(help="The rung to ask for.")] = None,
    min_quality: Annotated[
        Quality | None, Option(help="The lowest that an objective may force.")
    ] = None,
    max_tokens: options.MaxTokens = 64,
    temperature: options.Temperature = 0.0,
    ignore_eos: options.IgnoreEos = False,
    warmup: Annotated[
        int, Option(min=0, help="Untimed requests first, from the end of the data.")
    ] = 1,
    seed: Annotated[int, Option(help="Fixes the arrival times.")] = 0,
    timeout: Annotated[float, Option(min=0.001, help="Seconds allowed for each request.")] = 600.0,
    api_key: options.ClientKey = None,
    as_json: options.Json = False,
) -> None:
    """Load a server, and report latency, tokens a second, goodput and rungs used."""
    options.require_finite(locals())
    from mercury_serve.bench import load
    from mercury_serve.bench.client import connect
    from mercury_serve.bench.report import summarise
    from mercury_serve.bench.traces import read_trace

    if sum(map(bool, (concurrency, rate, trace))) > 1:
        raise MercuryError("give --concurrency or --rate or --trace, not two of them")
    if (burst and not rate) or (trace and data):
        raise MercuryError(
            "--burst needs --rate" if burst else "--trace makes its own prompts; drop --data"
        )
    arrivals = read_trace(trace)[:requests] if trace else []
    count = len(arrivals) or requests or 32
    rows = read_rows(data) if data else [PromptRow.asking(prompt) for prompt in starter_prompts()]
    offsets = [arrival.seconds / speed for arrival in arrivals]
    if rate:
        surge = load.Burst(burst or 1, burst_start, burst_seconds)
        offsets = load.arrival_times(count, rate, seed, surge)
    objectives = Objectives.of(deadline_ms, ttft_ms, tpot_ms)
    sent = objectives if send_deadline else None
    # These fields are sent only if they are set, since OpenAI's own servers refuse them.
    extras = {"ignore_eos": ignore_eos, "quality": quality, "min_quality": min_quality}
    fields: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    fields |= {name: value for name, value in extras.items() if value}

    async def run() -> tuple[list[load.RequestTiming], float]:
        async with connect(url or address, api_key, timeout) as client:
            contexts = await client.models() if trace or not model else {}
            fields["model"] = model or next(iter(contexts))
            calls = [load.BenchRequest(row, fields, sent) for row in islice(cycle(rows), count)]
            if trace:
                lengths = load.replayed(arrivals, contexts.get(fields["model"]), seed)
                calls = [load.BenchRequest(PromptRow(), fields | each, sent) for each in lengths]
            request = partial(load.timed_request, client)
            warmups = [
                load.BenchRequest(row, fields) for row in islice(cycle(reversed(rows)), warmup)
            ]
            await load.at_concurrency(request, warmups, 1)
            done = 0

            async def send(call: load.BenchRequest, due: float) -> load.RequestTiming:
                nonlocal done
                timing = await request(call, due)
                progress("Requests", done := done + 1, count)
                return timing

            started = time.perf_counter()
            timings = await (
                load.on_schedule(send, calls, offsets)
                if offsets
                else load.at_concurrency(send, calls, concurrency or 1)
            )
            return timings, time.perf_counter() - started

    with progress_display() as progress:
        timings, seconds = asyncio.run(run())
    pattern: dict[str, Any] = {"rate": rate} if rate else {"concurrency": concurrency or 1}
    if trace:
        pattern = {"trace": str(trace)}
    show({"model": fields["model"]} | pattern | summarise(timings, seconds, objectives), as_json)
    errors = [timing.error for timing in timings if timing.error]
    if errors:
        note(f"{len(errors)} requests failed. The first: {errors[0]}")
    if len(errors) == len(timings):
        raise typer.Exit(1)
