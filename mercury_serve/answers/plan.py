"""Checks a request as a whole, and lays out the jobs that answer it."""

import uuid
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from mercury_engines import RequestError
from mercury_serve.answers.choice import Choice
from mercury_serve.answers.served import Served
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.formats import Format
from mercury_serve.protocol.generation import Job
from mercury_serve.protocol.replies import Kind, Reply
from mercury_serve.protocol.requests import (
    MOST_CHOICES,
    ChatRequest,
    CompletionRequest,
    EditRequest,
    GenerationRequest,
)
from mercury_serve.text.code.context import code_task
from mercury_serve.text.glossary import Rewriter, Spellings
from mercury_serve.text.grammar import grammar_for
from mercury_serve.text.infill import FENCE
from mercury_serve.text.parts import Splitter
from mercury_serve.text.prompts import Prompt, prompts_of


@dataclass(frozen=True)
class Plan:
    reply: Reply
    jobs: list[Job]
    choices: list[Choice]
    """One for each job."""
    is_refused: bool
    """By the content filter, so that no job is to run."""

    @property
    def stated_tokens(self) -> int:
        """The prompts, and the limits that the answers have."""
        limits = (job.sampling.max_new_tokens or 0 for job in self.jobs)
        return sum(self.reply.prompt_lengths) + sum(limits)


def plan_for(
    request: GenerationRequest,
    model: Served,
    key: Key | None,
    arrived: float,
    deadline_header: str | None = None,
) -> Plan:
    """It may take a while, so call it off the event loop. `arrived` is by the wall clock."""
    chat = request if isinstance(request, ChatRequest) else None
    sampling, form = replace(request.sampling(), adapter=model.adapter), request.format()
    _refuse_conflicts(request, chat, form)
    model.text.limits.check_ids(sampling.logit_bias or (), "logit_bias")
    model.text.limits.check_ids(request.stop_token_ids, "stop_token_ids")
    prompts = prompts_of(request, model.text)
    reply = _reply(request, model, prompts)
    spellings = {} if form or not (key and key.glossary) else key.glossary.spellings()
    spellings |= request.glossary.spellings() if request.glossary else {}
    glossary = Spellings(spellings) if spellings else None
    priority = request.priority
    if key and key.priority is not None:
        asked = request.priority if "priority" in request.model_fields_set else key.priority
        priority = max(asked, key.priority)
    usual = Job(
        id=reply.id,
        prompt=[],
        sampling=sampling,
        keeps_stop=request.include_stop_str_in_output,
        grammar=grammar_for(form, chat, prompts[0].thinking, model.text.tokenizer.tag_ids),
        priority=priority,
        deadline_seconds=request.deadline_seconds(
            deadline_header, (key and key.deadline_ms) or model.settings.deadline_ms
        ),
        min_quality=request.floor(),
        arrived=arrived,
        # The filter must be able to end an answer, and a key pays for one that it abandons.
        stream=bool(request.stream or model.content_filter or (key and key.tokens_per_minute)),
        shows_drafts=reply.diffusing,
        realtime=request.realtime,
    )
    each = [prompt for prompt in prompts for _ in range(request.n)]
    choices = [
        Choice(
            index,
            splitter=_splitter(chat, form, prompt),
            rewriter=Rewriter(glossary) if glossary else None,
            rules=model.content_filter,
            around=_around(request, prompt),
        )
        for index, prompt in enumerate(each)
    ]
    per_prompt = [_job(request, usual, prompt) for prompt in prompts]
    jobs = [
        _drawn(job, index, draw)
        for index, (job, draw) in enumerate(product(per_prompt, range(request.n)))
    ]
    texts = (text for prompt in prompts for text in prompt.texts)
    return Plan(
        reply, jobs, choices, bool(model.content_filter and model.content_filter.refuses(texts))
    )


def _refuse_conflicts(
    request: GenerationRequest, chat: ChatRequest | None, form: Format | None
) -> None:
    shaping = form.param if form else "tools" if chat and chat.offered_tools else None
    conflicts = {
        "ignore_eos": request.ignore_eos and shaping,
        "glossary": request.glossary and form and form.param,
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


def _reply(request: GenerationRequest, model: Served, prompts: list[Prompt]) -> Reply:
    marks: dict[str, Any] = dict(model.marks)
    if dropped := prompts[0].dropped_messages:
        marks["truncated_messages"] = dropped
    kind: Kind = "edit.completion" if isinstance(request, EditRequest) else "text_completion"
    if isinstance(request, ChatRequest):
        kind = "chat.completion"
        if request.reasoning_summary:
            marks["reasoning_summary"] = {"content": None, "status": "unavailable"}
    return Reply(
        id=f"{'chatcmpl' if kind == 'chat.completion' else 'cmpl'}-{uuid.uuid4().hex}",
        model=request.model,
        kind=kind,
        prompt_lengths=[len(prompt.ids) + len(prompt.suffix_ids) for prompt in prompts],
        n=request.n,
        options=request.stream_options,
        with_logprobs=request.num_logprobs is not None,
        diffusing=isinstance(request, ChatRequest) and request.diffusing,
        marks=marks,
    )


def _job(request: GenerationRequest, usual: Job, prompt: Prompt) -> Job:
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
            max_new_tokens=sampling.max_new_tokens or prompt.max_tokens,
            suffix=prompt.suffix_ids or None,
        ),
        stop=stop,
        stop_token_ids=prompt.stop_token_ids.union(request.stop_token_ids),
        continues_prompt=prompt.before is not None,
        owed=prompt.owed,
        code=code,
    )


def _drawn(job: Job, index: int, draw: int) -> Job:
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
