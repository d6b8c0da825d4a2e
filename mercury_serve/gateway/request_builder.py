"""Turns one HTTP request into a `ReplicaRequest` for each choice, and picks the shape of its response."""

import json
import uuid
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from mercury_engines import RequestError, Sampling
from mercury_engines.state.request import Probe
from mercury_serve.gateway.core.models import ServedModel
from mercury_serve.gateway.core.reply import Kind, ResponseBuilder
from mercury_serve.gateway.core.request_group import RequestGroup
from mercury_serve.gateway.decisions import DecisionsBuilder
from mercury_serve.gateway.generation.choice import ChoiceProcessor
from mercury_serve.gateway.generation.pace import with_floors
from mercury_serve.gateway.messages_api import MessagesBuilder
from mercury_serve.gateway.responses_api import ResponsesBuilder
from mercury_serve.protocol.access import Key, digest, tenant_of
from mercury_serve.protocol.decisions import DecisionRequest
from mercury_serve.protocol.field_names import naming_fields
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.replica import ReplicaRequest, ThinkingLimit
from mercury_serve.protocol.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    EditRequest,
    FimRequest,
    GenerationRequest,
    TranslatedChat,
)
from mercury_serve.protocol.responses_api import ResponsesBody
from mercury_serve.text.chat.formats import ChatFormat
from mercury_serve.text.code.context import code_task
from mercury_serve.text.decisions import plan_probes
from mercury_serve.text.defaults import for_masked_model
from mercury_serve.text.grammar.builder import Markup, grammar_for, schema_check_for
from mercury_serve.text.infill import FENCE
from mercury_serve.text.output_parser import OutputParser
from mercury_serve.text.prompts import Prompt, prompts_of
from mercury_serve.text.terms.glossary import GlossaryRewriter, Spellings
from mercury_serve.text.terms.json_glossary import JsonRewriter
from mercury_serve.text.tokenizer import Tokenizer

# Each choice indexes the prediction anew, so more choices than this get less of it.
_WHOLE_PREDICTIONS = 8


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
    with naming_fields(body.field_names):
        common = _common_fields(body, model, key, arrived, headers)
        if isinstance(body, DecisionRequest):
            return _decision_group(body, model, common)
        return _generation_group(body, model, key, common)


def _generation_group(
    body: GenerationRequest, model: ServedModel, key: Key | None, common: ReplicaRequest
) -> RequestGroup:
    body = body.with_defaults(model.text.sampling_defaults, model.settings.max_output_tokens)
    chat = body if isinstance(body, ChatRequest) else None
    sampling, form = replace(body.sampling(), adapter=model.adapter), body.format()
    _refuse_conflicts(body, chat, form)
    model.text.limits.check_ids(sampling.logit_bias or (), "logit_bias")
    model.text.limits.check_ids(body.stop_token_ids, "stop_token_ids")
    model.text.limits.check_ids(body.allowed_token_ids, "allowed_token_ids")
    if body.num_prompt_logprobs is not None:
        _require_scorable(body, model)
        sampling = replace(sampling, logprobs=sampling.logprobs or 0)
    prompts = prompts_of(body, model.text)
    builder = _response_builder(body, model, prompts)
    spellings = key.glossary.spellings() if key and key.glossary else {}
    spellings |= body.glossary.spellings() if body.glossary else {}
    glossary = Spellings(spellings) if spellings else None
    tokenizer, chat_format = model.text.tokenizer, prompts[0].chat_format
    markup = Markup(chat_format, tokenizer.added_ids, tokenizer.is_native(chat_format))
    grammar = grammar_for(form, chat, prompts[0].thinking, markup, common.cache_salt)
    check = schema_check_for(form, chat, markup, common.cache_salt) if body.generates else None
    is_exact = bool(grammar) or _writes_code(body)
    sampling, floor = with_floors(sampling, body, key, model.settings, is_exact)
    if model.text.fills_in_place:
        sampling = for_masked_model(sampling, model.settings)
    if body.prediction:  # It is only a hint, so what could never fit in an answer is cut off.
        context = model.text.limits.max_model_len
        predicted = tokenizer.encode_text(body.prediction.text[: 8 * context], False)
        share = context * _WHOLE_PREDICTIONS // max(_WHOLE_PREDICTIONS, body.n * len(prompts))
        sampling = replace(sampling, prediction=predicted[:share])
    # The filter must be able to end an answer early, a key pays for an answer that it abandons, and
    # the gateway must see a first token to time it.
    is_watched = (
        model.content_filter
        or (key and key.tokens_per_minute)
        or common.objectives.stated.keys() - {"deadline"}
    )
    shared = replace(
        common,
        id=builder.id,
        group=builder.id,
        sampling=sampling,
        hidden_stop_tokens=_hidden_stop_tokens(body, tokenizer),
        call_openings=_call_openings(chat, chat_format) if chat and body.stop else (),
        keeps_stop=body.include_stop_str_in_output,
        grammar=grammar,
        thinking=_thinking(chat, prompts[0]),
        allowed_token_ids=array("i", set(body.allowed_token_ids)),
        shows_special_tokens=not body.skip_special_tokens,
        min_quality=floor,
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
            choices.append(
                ChoiceProcessor(index, splitter, rewriter, model.content_filter, around, check)
            )
    texts = (text for prompt in prompts for text in prompt.texts)
    return _group(body, model, builder, requests, choices, texts)


def _group(
    body: GenerationRequest,
    model: ServedModel,
    builder: ResponseBuilder,
    requests: list[ReplicaRequest],
    choices: list[ChoiceProcessor],
    texts: Iterable[str],
) -> RequestGroup:
    """`texts` are the caller's own, for the content filter."""
    is_refused = bool(model.content_filter and model.content_filter.refuses(texts))
    slots = model.settings.max_sequences
    return RequestGroup(
        builder, requests, choices, is_refused, body.generates, slots, body.field_names
    )


def _hidden_stop_tokens(body: GenerationRequest, tokenizer: Tokenizer) -> dict[int, str]:
    if not (body.stop and body.skip_special_tokens):
        return {}
    stops = "\0".join(body.stop)
    named = ((token, text) for text, token in tokenizer.added_ids.items() if text in stops)
    return {token: text for token, text in named if not tokenizer.decode([token])}


def _call_openings(chat: ChatRequest, form: ChatFormat) -> tuple[str, ...]:
    return (form.call.open or form.head.partition("NAME")[0],) if chat.offered_tools else ()


def _common_fields(
    body: GenerationRequest,
    model: ServedModel,
    key: Key | None,
    arrived: float,
    headers: Mapping[str, str] | None,
) -> ReplicaRequest:
    """Returns a request with no prompt, which says whose it is and how urgent."""
    priority = body.priority
    if key and key.priority is not None:  # A body may lower its key's priority, but not raise it.
        asked = body.priority if "priority" in body.model_fields_set else key.priority
        priority = max(asked, key.priority)
    defaults = () if headers is None else (key, model.settings)
    return ReplicaRequest(
        id="",
        prompt=[],
        sampling=Sampling(max_new_tokens=1, adapter=model.adapter),
        cache_salt=digest(f"{tenant_of(key)}/{body.cache_salt}".encode()),
        tenant=tenant_of(key),
        priority=priority,
        objectives=body.objectives(headers or {}, *defaults),
        arrived=arrived,
    )


def _decision_group(
    body: DecisionRequest, model: ServedModel, common: ReplicaRequest
) -> RequestGroup:
    planned = plan_probes(body, model.text)
    builder = DecisionsBuilder(
        id=f"dec-{uuid.uuid4().hex}",
        model=model.name,
        kind="decision",
        prompt_lengths=[len(each.prompt) for each in planned],
        extra_fields=dict(model.extra_fields),
        questions=body.questions,
        forks=[fork for each in planned for fork in each.forks],
    )
    requests = [
        replace(
            common,
            id=f"{builder.id}-{index}",
            group=builder.id,
            prompt=each.prompt,
            probe=each.probe,
        )
        for index, each in enumerate(planned)
    ]
    choices = [
        ChoiceProcessor(i, OutputParser("content"), None, None, ("", ""))
        for i in range(len(planned))
    ]
    texts = [text for message in body.messages for text in message.texts]
    texts += (text for each in body.questions for text in chain([each.instructions], *each.options))
    texts += map(str, body.chat_template_kwargs.values())
    return _group(body, model, builder, requests, choices, texts)


def _require_scorable(body: GenerationRequest, model: ServedModel) -> None:
    param = "echo" if body.prompt_logprobs is None else "prompt_logprobs"
    obstacles = {
        f"method {model.text.method}, which gives a prompt no probability": not model.text.is_causal,
        "n above 1": body.n > 1,
        "infilling or code checks": _writes_code(body),
        "stream": body.stream and body.prompt_logprobs is not None,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise RequestError(
            f"a prompt cannot be scored with {obstacle}", param, "unsupported_parameter"
        )


def _refuse_conflicts(
    body: GenerationRequest, chat: ChatRequest | None, form: Format | None
) -> None:
    grammar_param = form.param if form else "tools" if chat and chat.offered_tools else None
    conflicts = {
        "ignore_eos": body.ignore_eos and grammar_param,
        "glossary": body.glossary and form and form.kind != "json" and form.param,
        "allowed_token_ids": body.allowed_token_ids
        and (grammar_param or (_writes_code(body) and "infilling or code checks")),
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
    prefix = "chatcmpl-" if kind == "chat.completion" else "cmpl-"
    make: Callable[..., ResponseBuilder] = ResponseBuilder
    if isinstance(body, TranslatedChat) and isinstance(body.original, ResponsesBody):
        prefix, make = "resp_", partial(ResponsesBuilder, body=body.original)
    elif isinstance(body, TranslatedChat):
        context = model.text.limits.max_model_len
        prefix, make = "msg_", partial(MessagesBuilder, max_tokens=body.cap, context=context)
    if isinstance(body, TranslatedChat) and body.original.ignored_tools:
        extra_fields["ignored_tools"] = body.original.ignored_tools
    echoes = isinstance(body, CompletionRequest) and body.echo
    return make(
        id=prefix + uuid.uuid4().hex,
        echoed_logprobs=body.num_logprobs if echoes else None,
        prompt_logprobs=body.prompt_logprobs,
        model=model.name,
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


def _thinking(chat: ChatRequest | None, prompt: Prompt) -> ThinkingLimit | None:
    if chat is None or chat.thinking_tokens is None or prompt.thinking == "never":
        return None
    return ThinkingLimit(chat.thinking_tokens, prompt.thinking == "begun")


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
    default = body.token_cap or prompt.max_tokens or model.text.sampling_defaults.get("max_tokens")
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
    top = body.num_prompt_logprobs
    probe = None if top is None else Probe([(at, [t]) for at, t in enumerate(prompt.ids)], top)
    limit = sampling.max_new_tokens or _default_token_limit(body, prompt, model)
    request = replace(
        shared,
        prompt=prompt.ids,
        sampling=replace(sampling, max_new_tokens=limit, suffix=prompt.suffix_ids or None),
        stop=stop,
        stop_token_ids=prompt.stop_token_ids.union(body.stop_token_ids),
        continues_prompt=prompt.before is not None,
        healing_prefix=prompt.healing_prefix,
        code=code,
        probe=probe,
    )
    if sampling.seed is None and model.settings.seed is not None and sampling.temperature:
        seed = model.seeds.next_for(request, model.settings.seed)
        return replace(request, sampling=replace(request.sampling, seed=seed))
    return request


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
    text = prompt.before if prompt.kept is None else prompt.kept
    return text or "" if echoes else "", ""
