"""Turns one HTTP request into a `ReplicaRequest` for each choice, runs them, and merges their outputs."""

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

from mercury_engines import RequestError
from mercury_serve.gateway.choice import ChoiceProcessor
from mercury_serve.gateway.models import ServedModel
from mercury_serve.gateway.responses import ChoiceDelta, Kind, ResponseBuilder
from mercury_serve.protocol.access import Key, digest, tenant_of
from mercury_serve.protocol.context import ChoiceTiming, RequestContext, current_context
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.replica import ReplicaClient, ReplicaRequest, RequestOutput, Thinking
from mercury_serve.protocol.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    EditRequest,
    FimRequest,
    GenerationRequest,
)
from mercury_serve.text.code.context import code_task
from mercury_serve.text.defaults import for_masked_model
from mercury_serve.text.glossary import GlossaryRewriter, Spellings
from mercury_serve.text.grammar import Markup, grammar_for
from mercury_serve.text.infill import FENCE
from mercury_serve.text.json_glossary import JsonRewriter
from mercury_serve.text.output_parser import OutputParser
from mercury_serve.text.prompts import Prompt, prompts_of

# The content filter has its own threads, so that a slow hook delays nothing else.
_FILTER_THREADS = ThreadPoolExecutor(16, "filter")


@dataclass(frozen=True)
class RequestGroup:
    """The replica requests of one HTTP request (`n` for each prompt), and the builder of their response."""

    builder: ResponseBuilder
    requests: list[ReplicaRequest]
    choices: list[ChoiceProcessor]
    """One for each request."""
    is_refused: bool
    """Whether the content filter refused a prompt, in which case no request is run."""

    @property
    def stated_tokens(self) -> int:
        """The tokens to charge up front: the prompts, plus the token limit of each answer that has one."""
        limits = (request.sampling.max_new_tokens or 0 for request in self.requests)
        return sum(self.builder.prompt_lengths) + sum(limits)

    async def run(
        self, client: ReplicaClient, waits_for_room: bool = False
    ) -> AsyncGenerator[ChoiceDelta, None]:
        """Yields the deltas of all choices as they come. Closing it, or one request's failure, cancels all."""
        generate = partial(_retry_while_overloaded, client) if waits_for_room else client.generate
        if self.is_refused:
            for choice in self.choices:
                yield ChoiceDelta(choice.index, finish_reason="content_filter")
            return
        context = current_context()
        streams = [
            _choice_deltas(generate(replace(request, request_id=context.id)), choice, context)
            for request, choice in zip(self.requests, self.choices, strict=True)
        ]
        async with aclosing(streams[0] if len(streams) == 1 else _merged(streams)) as deltas:
            async for delta in deltas:
                yield delta


def build_request_group(
    body: GenerationRequest,
    model: ServedModel,
    key: Key | None,
    arrived: float,
    headers: Mapping[str, str] | None = None,
) -> RequestGroup:
    """Checks, templates and tokenises the body. Call it off the event loop. `arrived` is wall-clock time.

    Only a live request has `headers`, and only it takes its key's and its model's objectives.
    """
    body = body.with_defaults(model.text.sampling_defaults, model.settings.max_output_tokens)
    chat = body if isinstance(body, ChatRequest) else None
    sampling, form = replace(body.sampling(), adapter=model.adapter), body.format()
    _refuse_conflicts(body, chat, form)
    model.text.limits.check_ids(sampling.logit_bias or (), "logit_bias")
    model.text.limits.check_ids(body.stop_token_ids, "stop_token_ids")
    prompts = prompts_of(body, model.text)
    builder = _response_builder(body, model, prompts)
    spellings = key.glossary.spellings() if key and key.glossary else {}
    spellings |= body.glossary.spellings() if body.glossary else {}
    glossary = Spellings(spellings) if spellings else None
    priority = body.priority
    if key and key.priority is not None:  # A body may lower its key's priority, but not raise it.
        asked = body.priority if "priority" in body.model_fields_set else key.priority
        priority = max(asked, key.priority)
    salt = digest(f"{tenant_of(key)}/{body.cache_salt}".encode())
    tokenizer, chat_format = model.text.tokenizer, prompts[0].chat_format
    markup = Markup(chat_format, tokenizer.added_ids, tokenizer.is_native(chat_format))
    grammar = grammar_for(form, chat, prompts[0].thinking, markup, salt)
    floor = body.min_quality or (key and key.min_quality) or model.settings.min_quality
    if grammar or _writes_code(body):  # Structured output or code that is nearly right is wrong.
        floor = "high"
        sampling = replace(
            sampling,
            quality=floor,
            preset=None,
            denoising_steps=None,
            threshold=None,
            factor=None,
            credit=None,
        )
    if model.text.fills_in_place:
        sampling = for_masked_model(sampling, model.settings, body.token_limit is not None)
    if body.prediction:  # It is only a hint, so what could never fit in an answer is cut off.
        context = model.text.limits.max_model_len
        predicted = tokenizer.encode_text(body.prediction.text[: 8 * context], False)
        sampling = replace(sampling, prediction=predicted[:context])
    objectives = (
        body.objectives({}) if headers is None else body.objectives(headers, key, model.settings)
    )
    # The filter must be able to end an answer early, a key pays for an answer that it abandons, and
    # the gateway must see a first token to time it.
    is_watched = (
        model.content_filter
        or (key and key.tokens_per_minute)
        or objectives.stated.keys() - {"deadline"}
    )
    shared = ReplicaRequest(
        id=builder.id,
        prompt=[],
        sampling=sampling,
        keeps_stop=body.include_stop_str_in_output,
        grammar=grammar,
        thinking=_thinking(chat, prompts[0]),
        cache_salt=salt,
        priority=priority,
        objectives=objectives,
        min_quality=floor,
        arrived=arrived,
        stream=bool(body.stream or is_watched),
        shows_drafts=builder.diffusing,
        realtime=body.realtime,
    )
    requests, choices = list[ReplicaRequest](), list[ChoiceProcessor]()
    for prompt in prompts:
        request = _request_for_prompt(body, shared, prompt, model)
        for draw in range(body.n):
            index, around = len(requests), _around(body, prompt)
            splitter, rewriter = _splitter(chat, form, prompt), _rewriter(glossary, form)
            requests.append(_request_for_choice(request, index, draw))
            choices.append(ChoiceProcessor(index, splitter, rewriter, model.content_filter, around))
    texts = (text for prompt in prompts for text in prompt.texts)
    is_refused = bool(model.content_filter and model.content_filter.refuses(texts))
    return RequestGroup(builder, requests, choices, is_refused)


def _refuse_conflicts(
    body: GenerationRequest, chat: ChatRequest | None, form: Format | None
) -> None:
    grammar_param = form.param if form else "tools" if chat and chat.offered_tools else None
    conflicts = {
        "ignore_eos": body.ignore_eos and grammar_param,
        "glossary": body.glossary and form and form.kind != "json" and form.param,
        "code_language": body.code_language
        and (grammar_param or (body.num_logprobs is not None and "logprobs")),
    }
    for name, other in conflicts.items():
        if other:
            message = f"{name} cannot be combined with {other}"
            raise RequestError(message, name, "unsupported_parameter")
    if chat and chat.diffusing and not chat.stream:
        message = "diffusing needs stream to be true"
        raise RequestError(message, "diffusing", "diffusing_not_supported")
    if isinstance(body, CompletionRequest) and len(body.prompts) * body.n > MAX_CHOICES:
        raise RequestError(f"n times the number of prompts may be {MAX_CHOICES} at most", "n")
    if isinstance(body, EditRequest) and body.stream:
        raise RequestError("edits are not streamed", "stream", "unsupported_parameter")


def _response_builder(
    body: GenerationRequest, model: ServedModel, prompts: list[Prompt]
) -> ResponseBuilder:
    extra_fields: dict[str, Any] = dict(model.extra_fields)
    if dropped := prompts[0].dropped_messages:
        extra_fields["truncated_messages"] = dropped
    kind: Kind = "edit.completion" if isinstance(body, EditRequest) else "text_completion"
    if isinstance(body, ChatRequest):
        kind = "chat.completion"
        if body.reasoning_summary:
            extra_fields["reasoning_summary"] = {"content": None, "status": "unavailable"}
    return ResponseBuilder(
        id=f"{'chatcmpl' if kind == 'chat.completion' else 'cmpl'}-{uuid.uuid4().hex}",
        model=body.model,
        kind=kind,
        prompt_lengths=[len(prompt.ids) + len(prompt.suffix_ids) for prompt in prompts],
        n=body.n,
        options=body.stream_options,
        with_logprobs=body.num_logprobs is not None,
        diffusing=isinstance(body, ChatRequest) and body.diffusing,
        has_functions=isinstance(body, ChatRequest) and bool(body.functions),
        extra_fields=extra_fields,
    )


def _writes_code(body: GenerationRequest) -> bool:
    has_suffix = isinstance(body, CompletionRequest) and body.suffix
    return bool(body.code_language or has_suffix or isinstance(body, FimRequest | EditRequest))


def _thinking(chat: ChatRequest | None, prompt: Prompt) -> Thinking | None:
    if chat is None or chat.thinking_tokens is None or prompt.thinking == "never":
        return None
    return Thinking(chat.thinking_tokens, prompt.thinking == "begun")


def _rewriter(
    glossary: Spellings | None, form: Format | None
) -> GlossaryRewriter | JsonRewriter | None:
    """Returns what applies the glossary. A regex or a choice leaves no free text to apply it to."""
    if glossary is None or form is None:
        return GlossaryRewriter(glossary) if glossary else None
    if form.kind != "json":
        return None
    schema = json.loads(form.value) if isinstance(form.value, str) else form.value
    return JsonRewriter(glossary, schema)


def _default_token_limit(body: GenerationRequest, prompt: Prompt, model: ServedModel) -> int | None:
    """Returns the token limit for a body that sets none, cut to the room that the prompt leaves."""
    default = prompt.max_tokens or model.text.sampling_defaults.get("max_tokens")
    limits = (default and max(int(default), body.min_tokens), model.settings.max_output_tokens)
    room = model.text.limits.max_model_len - len(prompt.ids) - len(prompt.suffix_ids)
    return min(room, *map(int, filter(None, limits))) if any(limits) else None


def _request_for_prompt(
    body: GenerationRequest, shared: ReplicaRequest, prompt: Prompt, model: ServedModel
) -> ReplicaRequest:
    sampling, code, stop = shared.sampling, None, (*body.stop, *prompt.stop)
    if body.code_language:
        code = code_task(body.code_language, prompt.before, prompt.after)
        if prompt.before is not None and FENCE not in prompt.before:
            stop += (f"\n{FENCE}",)  # A fence means that the model mistook the file for Markdown.
    limit = sampling.max_new_tokens or _default_token_limit(body, prompt, model)
    return replace(
        shared,
        prompt=prompt.ids,
        sampling=replace(sampling, max_new_tokens=limit, suffix=prompt.suffix_ids or None),
        stop=stop,
        stop_token_ids=prompt.stop_token_ids.union(body.stop_token_ids),
        continues_prompt=prompt.before is not None,
        healing_prefix=prompt.healing_prefix,
        code=code,
    )


def _request_for_choice(request: ReplicaRequest, index: int, draw: int) -> ReplicaRequest:
    """A prompt's choices differ only in their ids and seeds."""
    sampling = request.sampling
    seed = None if sampling.seed is None else sampling.seed + draw
    return replace(request, id=f"{request.id}-{index}", sampling=replace(sampling, seed=seed))


def _splitter(chat: ChatRequest | None, form: Format | None, prompt: Prompt) -> OutputParser:
    if chat is None:
        return OutputParser("content")
    functions = [tool.function.name for tool in chat.offered_tools if chat.tool_choice.allows(tool)]
    # With structured output, a tool call can only open the answer. A later tag is part of that output.
    only_first = form is not None
    return OutputParser(
        "reasoning" if prompt.thinking == "begun" else "start",
        functions,
        only_first,
        prompt.chat_format,
    )


def _around(body: GenerationRequest, prompt: Prompt) -> tuple[str, str]:
    """Returns the text to put before and after a choice's content: an edit's fence, or an echoed prompt."""
    if isinstance(body, EditRequest):
        return f"{FENCE}\n", f"\n{FENCE}"
    echoes = isinstance(body, CompletionRequest) and body.echo
    return prompt.before or "" if echoes else "", ""


async def _retry_while_overloaded(
    client: ReplicaClient, request: ReplicaRequest
) -> AsyncGenerator[RequestOutput, None]:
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
    outputs: AsyncGenerator[RequestOutput, None], choice: ChoiceProcessor, context: RequestContext
) -> AsyncGenerator[ChoiceDelta, None]:
    run_in_thread = asyncio.get_running_loop().run_in_executor
    context.timings.append(timing := ChoiceTiming(choice.index))
    async with aclosing(outputs):
        async for output in outputs:
            timing.observe(output)
            if choice.is_slow:
                delta = await run_in_thread(_FILTER_THREADS, choice.process, output)
            else:
                delta = choice.process(output)
            yield delta
            if delta.finish_reason and not output.finish_reason:
                return  # The filter ended the choice, and closing `outputs` cancels the request.


async def _merged(
    streams: list[AsyncGenerator[ChoiceDelta, None]],
) -> AsyncGenerator[ChoiceDelta, None]:
    """Interleaves the streams as their deltas arrive. In the queue, None marks the end of a stream."""
    arrivals: asyncio.Queue[ChoiceDelta | Exception | None] = asyncio.Queue(len(streams))

    async def forward(stream: AsyncGenerator[ChoiceDelta, None]) -> None:
        try:
            async with aclosing(stream):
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
