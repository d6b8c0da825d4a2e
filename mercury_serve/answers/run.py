"""Runs a plan's jobs, and merges their changes."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import chain, repeat

from mercury_serve.answers.choice import Choice
from mercury_serve.answers.plan import Plan
from mercury_serve.protocol.changes import Change
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.generation import Delta, Fleet, Job
from mercury_serve.protocol.trail import Run, Trail, current_trail

_FILTERING = ThreadPoolExecutor(16, "filter")  # Its own, so that a slow hook holds up nothing else.


async def changes_of(
    plan: Plan, fleet: Fleet, waits_for_room: bool = False
) -> AsyncGenerator[Change, None]:
    """Closing it, or the failure of one job, cancels them all."""
    generate = partial(_when_there_is_room, fleet) if waits_for_room else fleet.generate
    if plan.is_refused:
        for choice in plan.choices:
            yield Change(choice.index, finish_reason="content_filter")
        return
    trail = current_trail()
    streams = [
        _follow(generate(replace(job, request_id=trail.id)), choice, trail)
        for job, choice in zip(plan.jobs, plan.choices, strict=True)
    ]
    async with aclosing(streams[0] if len(streams) == 1 else _merged(streams)) as changes:
        async for change in changes:
            yield change


async def _when_there_is_room(fleet: Fleet, job: Job) -> AsyncGenerator[Delta, None]:
    for pause in chain((0.05, 0.2, 0.5), repeat(1.0)):
        try:
            async with aclosing(fleet.generate(job)) as deltas:
                async for delta in deltas:
                    yield delta
            return
        except ApiError as error:
            if error.code != "overloaded":
                raise
        await asyncio.sleep(pause)


async def _follow(
    deltas: AsyncGenerator[Delta, None], choice: Choice, trail: Trail
) -> AsyncGenerator[Change, None]:
    trail.runs.append(run := Run(choice.index))
    async with aclosing(deltas):
        async for delta in deltas:
            run.saw(delta)
            if choice.is_slow:
                change = await asyncio.get_running_loop().run_in_executor(
                    _FILTERING, choice.take, delta
                )
            else:
                change = choice.take(delta)
            yield change
            if change.finish_reason and not delta.finish_reason:
                return


async def _merged(streams: list[AsyncGenerator[Change, None]]) -> AsyncGenerator[Change, None]:
    arrivals: asyncio.Queue[Change | Exception | None] = asyncio.Queue(len(streams))

    async def forward(stream: AsyncGenerator[Change, None]) -> None:
        try:
            async with aclosing(stream):
                async for change in stream:
                    await arrivals.put(change)
        except Exception as error:
            await arrivals.put(error)
        await arrivals.put(None)

    tasks = [asyncio.create_task(forward(stream)) for stream in streams]
    try:
        for _ in tasks:
            while (item := await arrivals.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
