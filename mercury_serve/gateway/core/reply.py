"""Builds OpenAI's and Inception's response objects and stream chunks from each choice's deltas."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mercury_engines.state.request import Score
from mercury_serve.gateway.generation import logprobs
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.objectives import NAMES
from mercury_serve.protocol.replica import CodeReport, RequestStats, TokenLogprob
from mercury_serve.protocol.requests import StreamOptions

Reason = Literal["stop", "length", "tool_calls", "content_filter"]


class CallPart(NamedTuple):
    """A piece of a choice's tool call. Only a call's first part has its `id` and `name`."""

    number: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass
class ChoiceDelta:
    """What one choice has gained, after tool parsing and filtering. Its stats and token counts are totals."""

    choice: int
    stats: RequestStats = field(default_factory=lambda: RequestStats({}))
    content: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    runs: list[tuple[str, int]] = field(default_factory=list)
    """The content, as runs of characters that one rung wrote."""
    draft: str = ""
    """Content that may follow. Any of it may still change."""
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    tokens_by_quality: Mapping[str, int] = field(default_factory=dict)
    finish_reason: Reason | None = None
    code: CodeReport | None = None
    stop_string: str | None = None
    schema_error: str | None = None
    readings: Sequence[Sequence[Score]] = ()
    spellings: Mapping[int, bytes] = field(default_factory=dict)

    def merge(self, later: "ChoiceDelta") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        self.logprobs += later.logprobs
        for run in later.runs:
            self.add_run(*run)
        for part in later.calls:
            self.add_call(part)
        self.stats, self.draft, self.code = later.stats, later.draft, later.code
        self.completion_tokens = later.completion_tokens
        self.tokens_by_quality = later.tokens_by_quality
        self.reasoning_tokens = later.reasoning_tokens
        self.finish_reason, self.stop_string = later.finish_reason, later.stop_string
        self.schema_error = later.schema_error
        if later.readings:
            self.readings, self.spellings = later.readings, later.spellings

    def add_run(self, rung: str, length: int) -> None:
        if self.runs and self.runs[-1][0] == rung:
            self.runs[-1] = rung, self.runs[-1][1] + length
        elif length:
            self.runs.append((rung, length))

    def add_call(self, part: CallPart) -> None:
        if self.calls and (last := self.calls[-1]).number == part.number:
            self.calls[-1] = last._replace(arguments=last.arguments + part.arguments)
        else:
            self.calls.append(part)


Json = dict[str, Any]
Kind = Literal["chat.completion", "text_completion", "edit.completion", "decision"]

DUMMY_WARNING = "the weights are random (load_format is dummy), so answers mean nothing"


@dataclass(kw_only=True)
class ResponseBuilder:
    """Gathers an HTTP request's deltas into a response or chunks. Each prompt has `n` adjacent choices."""

    id: str
    model: str
    kind: Kind
    prompt_lengths: Sequence[int]
    n: int = 1
    options: StreamOptions = field(default_factory=StreamOptions)
    with_logprobs: bool = False
    echoed_logprobs: int | None = None
    """If set, the prompt's tokens come first among the logprobs, with this many alternatives."""
    prompt_logprobs: int | None = None
    diffusing: bool = False
    has_functions: bool = False
    """Whether the request used OpenAI's legacy `functions`, so that its one call must take that form too."""
    extra_fields: Json = field(default_factory=dict)
    """Top-level fields to add to the response and to every chunk."""
    created: int = field(default_factory=lambda: int(time.time()))
    choices: dict[int, ChoiceDelta] = field(default_factory=dict, init=False)
    verdicts: Mapping[str, bool] = field(default_factory=dict, init=False)
    """Whether each of the request's objectives has been met."""
    _offsets: Counter[int] = field(default_factory=Counter, init=False)
    _frames: dict[int, str] = field(default_factory=dict, init=False)

    @property
    def is_finished(self) -> bool:
        finished = sum(choice.finish_reason is not None for choice in self.choices.values())
        return finished == self.n * len(self.prompt_lengths)

    def add(self, delta: ChoiceDelta) -> None:
        if delta.readings and self.echoed_logprobs is not None:
            scores = logprobs.echoed(delta.readings, delta.spellings, self.echoed_logprobs)
            delta.logprobs = logprobs.aligned(scores, delta.content)
        if delta.readings and delta.finish_reason and self.kind != "decision":
            delta.finish_reason = "length"  # Its token limit was 0.
        self.choices.setdefault(delta.choice, ChoiceDelta(delta.choice)).merge(delta)

    def whole(self) -> Json:
        """Returns the body of an unstreamed response."""
        answers = [self.choices[index] for index in sorted(self.choices)]
        choices = [
            self._choice(each, self._body(each)) | self._logprobs(each, 0) | self._ending(each)
            for each in answers
        ]
        totals = {"usage": self.usage(), "denoising": self._denoising(answers)}
        if (top := self.prompt_logprobs) is not None:
            for place, each in zip(
                choices if self.kind == "text_completion" else [totals], answers, strict=True
            ):
                place["prompt_logprobs"] = logprobs.of_prompt(each.readings, each.spellings, top)
        return self._envelope(self.kind, choices) | totals

    def encoded(self, chunks: Sequence[Json], is_last: bool = False) -> bytes:
        return b"".join(map(server_sent_event, chunks)) + b"data: [DONE]\n\n" * is_last

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def error_chunks(self, error: ApiError) -> list[Json]:
        """Returns what ends a stream that fails."""
        return [error.body()]

    def chunks(self, delta: ChoiceDelta) -> list[Json]:
        """Adds the delta, and returns the chunks now due, in order: role, text, finish reason and usage."""
        chunks = []
        if delta.choice not in self.choices and self.kind != "text_completion":
            chunks.append(self._chunk(delta, {"role": "assistant", "content": ""}))
        self.add(delta)
        answer = self.choices[delta.choice]
        payload = _reasoning(delta)
        if self.diffusing:
            chunks += self._diffusion_chunk(answer)
        elif delta.content:
            payload["content"] = delta.content
        if delta.calls and self.has_functions:
            payload["function_call"] = _call(delta.calls[0])["function"]
        elif delta.calls:
            payload["tool_calls"] = [{"index": part.number, **_call(part)} for part in delta.calls]
        if payload or delta.logprobs:
            scores = self._logprobs(delta, self._offsets[delta.choice])
            self._offsets[delta.choice] += sum(
                logprobs.num_characters(p.token) for p in delta.logprobs
            )
            chunks.append(self._chunk(delta, payload, scores))
        if delta.finish_reason:
            last = self._chunk(delta, {}, self._ending(delta))
            chunks.append(last | {"denoising": self._denoising([answer])})
        if delta.finish_reason and self.options.include_usage and self.is_finished:
            chunks.append(self._envelope(self._chunk_kind, []) | {"usage": self.usage()})
        return chunks

    def closing_chunks(self) -> list[Json]:
        """Returns what follows the last delta's chunks, once the request's outcome is known."""
        return []

    def usage(self) -> Json:
        prompt = sum(self.prompt_lengths)
        completion = sum(choice.completion_tokens for choice in self.choices.values())
        one_per_prompt = [choice for index, choice in self.choices.items() if index % self.n == 0]
        reasoning = sum(choice.reasoning_tokens for choice in self.choices.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(c.stats.cached_tokens for c in one_per_prompt)
            },
        } | ({"completion_tokens_details": {"reasoning_tokens": reasoning}} if reasoning else {})

    def input_output_usage(self) -> Json:
        """Returns the usage under the names of OpenAI's newer routes."""
        usage = self.usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage.get(
                "completion_tokens_details", {"reasoning_tokens": 0}
            ),
            "total_tokens": usage["total_tokens"],
        }

    def own_fields(self) -> Json:
        """Returns what this server adds to a finished response of another API."""
        answers = list(self.choices.values())
        return {"denoising": self._denoising(answers), **_fault(answers[0]), **self.extra_fields}

    def summary(self) -> Json:
        """Returns the figures for the request's log line. They include none of the text."""
        usage = self.usage()
        counts = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
        denoising = self._denoising(list(self.choices.values())) if self.choices else {}
        return {"completion_id": self.id, **counts, **usage["prompt_tokens_details"], **denoising}

    @property
    def _chunk_kind(self) -> str:
        return self.kind if self.kind == "text_completion" else f"{self.kind}.chunk"

    def _body(self, answer: ChoiceDelta) -> Json:
        if self.kind == "text_completion":
            return {"text": answer.content}
        message = {"role": "assistant", "content": answer.content, "refusal": None}
        calls: Json = {"content": answer.content or None} if answer.calls else {}
        if answer.calls and self.has_functions:
            calls["function_call"] = _call(answer.calls[0])["function"]
        elif answer.calls:
            calls["tool_calls"] = list(map(_call, answer.calls))
        return {"message": message | _reasoning(answer) | calls}

    def _ending(self, delta: ChoiceDelta) -> Json:
        checks = {"code_checks": delta.code._asdict()} if delta.code else {}
        is_function = self.has_functions and delta.finish_reason == "tool_calls"
        reason = "function_call" if is_function else delta.finish_reason
        return {"finish_reason": reason, **checks, **_fault(delta)}

    def _diffusion_chunk(self, answer: ChoiceDelta) -> list[Json]:
        """Returns all the content so far plus its draft, if that has changed or the choice has ended."""
        text = answer.content + answer.draft
        if text == self._frames.get(answer.choice, "") and not answer.finish_reason:
            return []
        self._frames[answer.choice] = text
        meta = {
            "diffusion_content": True,
            "diffusion_progress": float(answer.finish_reason is not None),
            "settled": len(answer.content),
            "rungs": list(answer.runs),
            "steps": sum(answer.stats.steps_by_quality.values()),
        }
        return [self._chunk(answer, {"content": text}) | {"diffusion_meta": meta}]

    def _chunk(self, delta: ChoiceDelta, payload: Json, fields: Json | None = None) -> Json:
        is_text = self.kind == "text_completion"
        body = {"text": payload.get("content", "")} if is_text else {"delta": payload}
        chunk = self._envelope(self._chunk_kind, [self._choice(delta, body) | (fields or {})])
        if self.options.include_usage:
            chunk["usage"] = self.usage() if self.options.continuous_usage_stats else None
        return chunk

    def _choice(self, delta: ChoiceDelta, body: Json) -> Json:
        return {"index": delta.choice, **body, "logprobs": None, "finish_reason": None}

    def _logprobs(self, delta: ChoiceDelta, offset: int) -> Json:
        if not self.with_logprobs:
            return {}
        if self.kind == "text_completion":
            return {"logprobs": logprobs.for_completion(delta.logprobs, offset)}
        return {"logprobs": {"content": logprobs.for_chat(delta.logprobs), "refusal": None}}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return {**head, "choices": choices, **self.extra_fields}

    def _denoising(self, answers: Sequence[ChoiceDelta]) -> Json:
        by_quality = sum((Counter(each.stats.steps_by_quality) for each in answers), Counter[str]())
        tokens, steps = sum(answer.completion_tokens for answer in answers), by_quality.total()
        return {
            "steps": steps,
            "tokens_per_step": round(tokens / max(1, steps), 3),
            "steps_by_quality": dict(by_quality),
            "tokens_by_quality": dict(
                sum((Counter(each.tokens_by_quality) for each in answers), Counter[str]())
            ),
            **{f"{name}_met": self.verdicts.get(name) for name in NAMES},
            "queue_ms": round(max(answer.stats.queue_ms for answer in answers), 1),
            "replica": answers[0].stats.replica,
        }


def server_sent_event(data: Json, name: str | None = None) -> bytes:
    # ASCII only: some clients split lines at Unicode separators, which an answer may contain.
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


def _fault(delta: ChoiceDelta) -> Json:
    return {"schema_error": delta.schema_error} if delta.schema_error else {}


def _reasoning(delta: ChoiceDelta) -> Json:
    """Sends the reasoning under both names, because clients differ in which they read."""
    text = delta.reasoning
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(part: CallPart) -> Json:
    if part.id is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": part.id, "type": "function", "function": function}
