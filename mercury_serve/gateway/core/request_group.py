"""Runs the `ReplicaRequest`s of one HTTP request, and merges their outputs."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat

from mercury_engines import Sampling
from mercury_engines.state.request import Probe
from mercury_serve.gateway.core.reply import ChoiceDelta, Reply
from mercury_serve.protocol.context import ChoiceTiming, RequestContext, current_context
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.field_names import FieldNames, naming_fields
from mercury_serve.protocol.replica import ReplicaClient, ReplicaOutput, ReplicaRequest

Generate = Callable[[ReplicaRequest], AsyncGenerator[ReplicaOutput, None]]


class OutputReader:
    """Runs one choice's request, and turns its outputs into deltas. As it is, it reads a probe."""

    def __init__(self, index: int) -> None:
        self.index = index

    def outputs(
        self, generate: Generate, request: ReplicaRequest
    ) -> AsyncGenerator[ReplicaOutput, None]:
        return generate(request)

    async def read(self, output: ReplicaOutput, tenant: str) -> ChoiceDelta:
        reason, readings = output.finish_reason, output.readings
        return ChoiceDelta(self.index, output.stats, finish_reason=reason, readings=readings)


def probe_sampling(probe: Probe, adapter: str | None, logprobs: int | None = None) -> Sampling:
    """A probe draws nothing, but the replica takes from this the room that its canvas needs."""
    room = len(probe.canvas) or 1
    return Sampling(max_new_tokens=room, temperature=0, adapter=adapter, logprobs=logprobs)


@dataclass(frozen=True)
class RequestGroup:
    """The replica requests of one HTTP request, one for each choice, and the reply that they make."""

    reply: Reply
    requests: list[ReplicaRequest]
    readers: list[OutputReader]
    is_refused: bool
    """Whether the content filter refused a prompt, in which case no request is run."""
    stated_tokens: int
    """The tokens to charge up front."""
    slots: int
    """The size of a replica's batch. The requests take no more of each replica, so they fill no queue."""
    field_names: FieldNames

    async def run(
        self, client: ReplicaClient, waits_for_room: bool = False
    ) -> AsyncGenerator[ChoiceDelta, None]:
        """Yields the deltas of all choices as they come. Closing it, or one request's failure, cancels all."""
        if self.is_refused:
            for reader in self.readers:
                yield ChoiceDelta(reader.index, finish_reason="content_filter")
            return
        context, streams = current_context(), []
        for request, reader in zip(self.requests, self.readers, strict=True):
            generate: Generate = client.generate
            # The first request is admitted or refused for them all.
            if waits_for_room or reader.index:
                generate = partial(_retry_while_overloaded, client)
            outputs = reader.outputs(generate, replace(request, request_id=context.id))
            streams.append(_choice_deltas(outputs, reader, context, request.tenant))
        replicas = max(1, await client.num_wanted()) if len(streams) > self.slots else 1
        merged = streams[0] if len(streams) == 1 else _merged(streams, self.slots * replicas)
        with naming_fields(self.field_names):
            async with aclosing(merged) as deltas:
                async for delta in deltas:
                    yield delta


async def _retry_while_overloaded(
    client: ReplicaClient, request: ReplicaRequest
) -> AsyncGenerator[ReplicaOutput, None]:
    for pause in chain((0.05, 0.2, 0.5), repeat(1.0)):
        try:
            async with aclosing(client.generate(request)) as outputs:
                async for output in outputs:
                    yield output
            return
        except ApiError as error:
            if error.code != "overloaded":
                raise
        await asyncio.sleep(pause)


async def _choice_deltas(
    outputs: AsyncGenerator[ReplicaOutput, None],
    reader: OutputReader,
    context: RequestContext,
    tenant: str,
) -> AsyncGenerator[ChoiceDelta, None]:
    context.timings.append(timing := ChoiceTiming(reader.index))
    async with aclosing(outputs):
        async for output in outputs:
            timing.observe(output)
            yield (delta := await reader.read(output, tenant))
            if delta.finish_reason and not output.finish_reason:
                return  # The filter ended the choice, and closing `outputs` cancels the request.


async def _merged(
    streams: list[AsyncGenerator[ChoiceDelta, None]], max_running: int
) -> AsyncGenerator[ChoiceDelta, None]:
    """Interleaves the streams as their deltas arrive. In the queue, None marks the end of a stream."""
    arrivals: asyncio.Queue[ChoiceDelta | Exception | None] = asyncio.Queue(len(streams))
    turn = asyncio.Semaphore(max_running)

    async def forward(stream: AsyncGenerator[ChoiceDelta, None]) -> None:
        try:
            async with aclosing(stream), turn:
                async for delta in stream:
                    await arrivals.put(delta)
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
