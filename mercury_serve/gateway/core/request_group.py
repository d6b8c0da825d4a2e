"""Runs the `ReplicaRequest`s of one HTTP request, and merges their outputs."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat

from mercury_engines import Sampling
from mercury_engines.hooks import HIGH
from mercury_serve.gateway.core.reply import ChoiceDelta, ResponseBuilder
from mercury_serve.gateway.core.threads import FILTERS, GRAMMARS
from mercury_serve.gateway.generation.choice import ChoiceProcessor
from mercury_serve.protocol.context import ChoiceTiming, RequestContext, current_context
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.field_names import FieldNames, naming_fields
from mercury_serve.protocol.replica import ReplicaClient, ReplicaOutput, ReplicaRequest

Generate = Callable[[ReplicaRequest], AsyncGenerator[ReplicaOutput, None]]


@dataclass(frozen=True)
class RequestGroup:
    """The replica requests of one HTTP request (`n` for each prompt), and the builder of their response."""

    builder: ResponseBuilder
    requests: list[ReplicaRequest]
    choices: list[ChoiceProcessor]
    """One for each request."""
    is_refused: bool
    """Whether the content filter refused a prompt, in which case no request is run."""
    generates: bool
    """False if the prompts are only to be read."""
    slots: int
    """The size of a replica's batch. The requests take no more of each replica, so they fill no queue."""
    field_names: FieldNames

    @property
    def stated_tokens(self) -> int:
        """The tokens to charge up front: the prompts, plus the token limit of each answer that has one."""
        limits = (request.sampling.max_new_tokens or 0 for request in self.requests)
        return sum(self.builder.prompt_lengths) + sum(limits)

    async def run(
        self, client: ReplicaClient, waits_for_room: bool = False
    ) -> AsyncGenerator[ChoiceDelta, None]:
        """Yields the deltas of all choices as they come. Closing it, or one request's failure, cancels all."""
        if self.is_refused:
            for choice in self.choices:
                yield ChoiceDelta(choice.index, finish_reason="content_filter")
            return
        context, streams = current_context(), []
        for request, choice in zip(self.requests, self.choices, strict=True):
            generate: Generate = client.generate
            # The first request is admitted or refused for them all.
            if waits_for_room or choice.index:
                generate = partial(_retry_while_overloaded, client)
            if request.probe:
                generate = partial(_probing, generate, self.generates)
            elif not self.generates:
                generate = partial(_only_reading, generate)
            outputs = generate(replace(request, request_id=context.id))
            streams.append(_choice_deltas(outputs, choice, context, request.tenant))
        replicas = max(1, await client.num_wanted()) if len(streams) > self.slots else 1
        merged = streams[0] if len(streams) == 1 else _merged(streams, self.slots * replicas)
        with naming_fields(self.field_names):
            async with aclosing(merged) as deltas:
                async for delta in deltas:
                    yield delta


async def _only_reading(
    generate: Generate, request: ReplicaRequest
) -> AsyncGenerator[ReplicaOutput, None]:
    """Runs a request of one token, which leaves its prompt in the prefix cache, and drops that token."""
    async with aclosing(generate(request)) as outputs:
        async for output in outputs:
            if output.finish_reason:
                yield ReplicaOutput((), output.stats, "length")


async def _probing(
    generate: Generate, generates: bool, request: ReplicaRequest
) -> AsyncGenerator[ReplicaOutput, None]:
    """Runs a request's probe, and then its generation, which finds the prompt in the prefix cache."""
    assert request.probe is not None
    given, room = request.sampling, len(request.probe.canvas) or 1
    sampling = Sampling(
        max_new_tokens=room, temperature=0, adapter=given.adapter, logprobs=given.logprobs
    )
    probing = replace(request, id=f"{request.id}-probe", sampling=sampling, grammar=None)
    async with aclosing(generate(replace(probing, min_quality=HIGH))) as outputs:
        async for output in outputs:
            yield replace(output, finish_reason=None) if generates else output
    if generates:
        async with aclosing(generate(replace(request, probe=None))) as outputs:
            async for output in outputs:
                yield output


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
    choice: ChoiceProcessor,
    context: RequestContext,
    tenant: str,
) -> AsyncGenerator[ChoiceDelta, None]:
    context.timings.append(timing := ChoiceTiming(choice.index))
    async with aclosing(outputs):
        async for output in outputs:
            timing.observe(output)
            if choice.is_slow:
                delta = await FILTERS.run(tenant, choice.process, output)
            else:
                delta = choice.process(output)
            if delta.finish_reason and choice.checks_slowly:
                delta.schema_error = await GRAMMARS.run(tenant, choice.schema_error)
            elif delta.finish_reason:
                delta.schema_error = choice.schema_error()
            yield delta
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
