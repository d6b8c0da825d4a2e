"""Turns one HTTP request into a replica request for each choice, runs them and merges their output."""

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product, repeat
from typing import Any

from mercury_engines import RequestError
from mercury_serve.gateway.choice import ChoiceProcessor
from mercury_serve.gateway.models import ServedModel
from mercury_serve.protocol.access import Key, digest, tenant_of
from mercury_serve.protocol.context import ChoiceTiming, RequestContext, current_context
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.replica import ReplicaClient, ReplicaRequest, RequestOutput, Thinking
from mercury_serve.protocol.requests import (
    MOST_CHOICES,
    ChatRequest,
    CompletionRequest,
    EditRequest,
    FimRequest,
    GenerationRequest,
)
from mercury_serve.protocol.responses import ChoiceDelta, Kind, ResponseBuilder
from mercury_serve.text.code.context import code_task
from mercury_serve.text.defaults import for_masked_model
from mercury_serve.text.glossary import Rewriter, Spellings
from mercury_serve.text.grammar import grammar_for
from mercury_serve.text.infill import FENCE
from mercury_serve.text.json_glossary import JsonRewriter
from mercury_serve.text.parts import Splitter
from mercury_serve.text.prompts import Prompt, prompts_of

_FILTERING = ThreadPoolExecutor(16, "filter")  # Its own, so that a slow hook holds up nothing else.


@dataclass(frozen=True)
class RequestGroup:
    reply: ResponseBuilder
    requests: list[ReplicaRequest]
    choices: list[ChoiceProcessor]
    """One for each job."""
    is_refused: bool
    """By the content filter, so that no job is to run."""

    @property
    def stated_tokens(self) -> int:
        """The prompts, and the limits that the answers have."""
        limits = (job.sampling.max_new_tokens or 0 for job in self.requests)
        return sum(self.reply.prompt_lengths) + sum(limits)

    async def run(
        self, client: ReplicaClient, waits_for_room: bool = False
    ) -> AsyncGenerator[ChoiceDelta, None]:
        """Closing it, or the failure of one job, cancels them all."""
        generate = partial(_when_there_is_room, client) if waits_for_room else client.generate
        if self.is_refused:
            for choice in self.choices:
                yield ChoiceDelta(choice.index, finish_reason="content_filter")
            return
        context = current_context()
        streams = [
            _follow(generate(replace(job, request_id=context.id)), choice, context)
            for job, choice in zip(self.requests, self.choices, strict=True)
        ]
        async with aclosing(streams[0] if len(streams) == 1 else _merged(streams)) as changes:
            async for change in changes:
                yield change


def build_request_group(
    request: GenerationRequest,
    model: ServedModel,
    key: Key | None,
    arrived: float,
    deadline_header: str | None = None,
) -> RequestGroup:
    """It may take a while, so call it off the event loop. `arrived` is by the wall clock."""
    request = request.with_defaults(model.text.sampling_defaults, model.settings.max_output_tokens)
    chat = request if isinstance(request, ChatRequest) else None
    sampling, form = replace(request.sampling(), adapter=model.adapter), request.format()
    _refuse_conflicts(request, chat, form)
    model.text.limits.check_ids(sampling.logit_bias or (), "logit_bias")
    model.text.limits.check_ids(request.stop_token_ids, "stop_token_ids")
    prompts = prompts_of(request, model.text)
    reply = _reply(request, model, prompts)
    spellings = key.glossary.spellings() if key and key.glossary else {}
    spellings |= request.glossary.spellings() if request.glossary else {}
    glossary = Spellings(spellings) if spellings else None
    priority = request.priority
    if key and key.priority is not None:
        asked = request.priority if "priority" in request.model_fields_set else key.priority
        priority = max(asked, key.priority)
    salt = digest(f"{tenant_of(key)}/{request.cache_salt}".encode())
    grammar = grammar_for(form, chat, prompts[0].thinking, model.text.tokenizer.tag_ids, salt)
    floor = request.min_quality
    if grammar or _writes_code(request):  # A value or a program that is nearly right is wrong.
        floor = "high"
        sampling = replace(
            sampling, quality=floor, preset=None, denoising_steps=None, threshold=None
        )
    if model.text.fills_in_place:
        sampling = for_masked_model(sampling, model.settings, request.token_limit is not None)
    usual = ReplicaRequest(
        id=reply.id,
        prompt=[],
        sampling=sampling,
        keeps_stop=request.include_stop_str_in_output,
        grammar=grammar,
        thinking=_thinking(chat, prompts[0]),
        cache_salt=salt,
        priority=priority,
        deadline_seconds=request.deadline_seconds(
            deadline_header, (key and key.deadline_ms) or model.settings.deadline_ms
        ),
        min_quality=floor,
        arrived=arrived,
        # The filter must be able to end an answer, and a key pays for one that it abandons.
        stream=bool(request.stream or model.content_filter or (key and key.tokens_per_minute)),
        shows_drafts=reply.diffusing,
        realtime=request.realtime,
    )
    each = [prompt for prompt in prompts for _ in range(request.n)]
    choices = [
        ChoiceProcessor(
            index,
            splitter=_splitter(chat, form, prompt),
            rewriter=_rewriter(glossary, form),
            rules=model.content_filter,
            around=_around(request, prompt),
        )
        for index, prompt in enumerate(each)
    ]
    per_prompt = [_job(request, usual, prompt, model) for prompt in prompts]
    requests = [
        _drawn(job, index, draw)
        for index, (job, draw) in enumerate(product(per_prompt, range(request.n)))
    ]
    texts = (text for prompt in prompts for text in prompt.texts)
    return RequestGroup(
        reply, requests, choices, bool(model.content_filter and model.content_filter.refuses(texts))
    )


def _refuse_conflicts(
    request: GenerationRequest, chat: ChatRequest | None, form: Format | None
) -> None:
    shaping = form.param if form else "tools" if chat and chat.offered_tools else None
    conflicts = {
        "ignore_eos": request.ignore_eos and shaping,
        "glossary": request.glossary and form and form.kind != "json" and form.param,
        "code_language": request.code_language
        and (shaping or (request.num_logprobs is not None and "logprobs")),
    }
    for name, other in conflicts.items():
        if other:
            raise RequestError(
                f"{name} cannot be combined with {other}", name, "unsupported_parameter"
            )
    if chat and chat.diffusing and not chat.stream:
        raise RequestError(
            "diffusing needs stream to be true", "diffusing", "diffusing_not_supported"
        )
    if isinstance(request, CompletionRequest) and len(request.prompts) * request.n > MOST_CHOICES:
        raise RequestError(f"n times the number of prompts may be {MOST_CHOICES} at most", "n")
    if isinstance(request, EditRequest) and request.stream:
        raise RequestError("edits are not streamed", "stream", "unsupported_parameter")


def _reply(
    request: GenerationRequest, model: ServedModel, prompts: list[Prompt]
) -> ResponseBuilder:
    marks: dict[str, Any] = dict(model.marks)
    if dropped := prompts[0].dropped_messages:
        marks["truncated_messages"] = dropped
    kind: Kind = "edit.completion" if isinstance(request, EditRequest) else "text_completion"
    if isinstance(request, ChatRequest):
        kind = "chat.completion"
        if request.reasoning_summary:
            marks["reasoning_summary"] = {"content": None, "status": "unavailable"}
    return ResponseBuilder(
        id=f"{'chatcmpl' if kind == 'chat.completion' else 'cmpl'}-{uuid.uuid4().hex}",
        model=request.model,
        kind=kind,
        prompt_lengths=[len(prompt.ids) + len(prompt.suffix_ids) for prompt in prompts],
        n=request.n,
        options=request.stream_options,
        with_logprobs=request.num_logprobs is not None,
        diffusing=isinstance(request, ChatRequest) and request.diffusing,
        has_functions=isinstance(request, ChatRequest) and bool(request.functions),
        marks=marks,
    )


def _writes_code(request: GenerationRequest) -> bool:
    has_suffix = isinstance(request, CompletionRequest) and request.suffix
    return bool(
        request.code_language or has_suffix or isinstance(request, FimRequest | EditRequest)
    )


def _thinking(chat: ChatRequest | None, prompt: Prompt) -> Thinking | None:
    if chat is None or chat.thinking_tokens is None or prompt.thinking == "never":
        return None
    return Thinking(chat.thinking_tokens, prompt.thinking == "begun")


def _rewriter(glossary: Spellings | None, form: Format | None) -> Rewriter | JsonRewriter | None:
    """A pattern or a choice leaves no text free."""
    if glossary is None or form is None:
        return Rewriter(glossary) if glossary else None
    if form.kind != "json":
        return None
    return JsonRewriter(
        glossary, json.loads(form.value) if isinstance(form.value, str) else form.value
    )


def _usual_limit(request: GenerationRequest, prompt: Prompt, model: ServedModel) -> int | None:
    """For a request that names none."""
    default = prompt.max_tokens or model.text.sampling_defaults.get("max_tokens")
    limits = (default and max(int(default), request.min_tokens), model.settings.max_output_tokens)
    room = model.text.limits.max_model_len - len(prompt.ids) - len(prompt.suffix_ids)
    return min(room, *map(int, filter(None, limits))) if any(limits) else None


def _job(
    request: GenerationRequest, usual: ReplicaRequest, prompt: Prompt, model: ServedModel
) -> ReplicaRequest:
    sampling, code, stop = usual.sampling, None, (*request.stop, *prompt.stop)
    if request.code_language:
        code = code_task(request.code_language, prompt.before, prompt.after)
        if prompt.before is not None and FENCE not in prompt.before:
            stop += (f"\n{FENCE}",)  # The model has taken the file for a page of Markdown.
    return replace(
        usual,
        prompt=prompt.ids,
        sampling=replace(
            sampling,
            max_new_tokens=sampling.max_new_tokens or _usual_limit(request, prompt, model),
            suffix=prompt.suffix_ids or None,
        ),
        stop=stop,
        stop_token_ids=prompt.stop_token_ids.union(request.stop_token_ids),
        continues_prompt=prompt.before is not None,
        healing_prefix=prompt.healing_prefix,
        code=code,
    )


def _drawn(job: ReplicaRequest, index: int, draw: int) -> ReplicaRequest:
    """A prompt's choices differ only in their ids and seeds."""
    seed = None if job.sampling.seed is None else job.sampling.seed + draw
    return replace(job, id=f"{job.id}-{index}", sampling=replace(job.sampling, seed=seed))


def _splitter(chat: ChatRequest | None, form: Format | None, prompt: Prompt) -> Splitter:
    if chat is None:
        return Splitter("content")
    finds_calls = bool(chat.offered_tools)
    # Beside a format, a call can only open the answer: a later tag is a part of the format's text.
    only_first = form is not None
    return Splitter("reasoning" if prompt.thinking == "begun" else "start", finds_calls, only_first)


def _around(request: GenerationRequest, prompt: Prompt) -> tuple[str, str]:
    if isinstance(request, EditRequest):
        return f"{FENCE}\n", f"\n{FENCE}"
    echoes = isinstance(request, CompletionRequest) and request.echo
    return prompt.before or "" if echoes else "", ""


async def _when_there_is_room(
    client: ReplicaClient, job: ReplicaRequest
) -> AsyncGenerator[RequestOutput, None]:
    for pause in chain((0.05, 0.2, 0.5), repeat(1.0)):
        try:
            async with aclosing(client.generate(job)) as deltas:
                async for delta in deltas:
                    yield delta
            return
        except ApiError as error:
            if error.code != "overloaded":
                raise
        await asyncio.sleep(pause)


async def _follow(
    deltas: AsyncGenerator[RequestOutput, None], choice: ChoiceProcessor, context: RequestContext
) -> AsyncGenerator[ChoiceDelta, None]:
    context.runs.append(run := ChoiceTiming(choice.index))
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


async def _merged(
    streams: list[AsyncGenerator[ChoiceDelta, None]],
) -> AsyncGenerator[ChoiceDelta, None]:
    arrivals: asyncio.Queue[ChoiceDelta | Exception | None] = asyncio.Queue(len(streams))

    async def forward(stream: AsyncGenerator[ChoiceDelta, None]) -> None:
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
