"""Builds OpenAI's and Inception's completion objects and stream chunks from each choice's deltas."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from mercury_serve.protocol.replica import CodeReport, RequestStats, TokenLogprob
from mercury_serve.protocol.requests import StreamOptions

Reason = Literal["stop", "length", "tool_calls", "content_filter"]


class CallPart(NamedTuple):
    number: int
    arguments: str
    id: str | None = None
    """Set, like the name, in a call's first part."""
    name: str | None = None


@dataclass
class ChoiceDelta:
    """What one of a request's choices has gained. The counts are totals."""

    choice: int
    stats: RequestStats = field(default_factory=lambda: RequestStats({}))
    content: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    draft: str = ""
    """Content that may follow, and may all change."""
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    finish_reason: Reason | None = None
    code: CodeReport | None = None

    def absorb(self, later: "ChoiceDelta") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        self.logprobs += later.logprobs
        for part in later.calls:
            self.add_call(part)
        self.stats, self.draft, self.code = later.stats, later.draft, later.code
        self.completion_tokens = later.completion_tokens
        self.reasoning_tokens = later.reasoning_tokens
        self.finish_reason = later.finish_reason

    def add_call(self, part: CallPart) -> None:
        if self.calls and (last := self.calls[-1]).number == part.number:
            self.calls[-1] = last._replace(arguments=last.arguments + part.arguments)
        else:
            self.calls.append(part)


Json = dict[str, Any]
Kind = Literal["chat.completion", "text_completion", "edit.completion"]

DUMMY_WARNING = "the weights are random (load_format is dummy), so answers mean nothing"


@dataclass(kw_only=True)
class ResponseBuilder:
    """Gathers a request's changes. Each prompt has `n` choices in a row."""

    id: str
    model: str
    kind: Kind
    prompt_lengths: Sequence[int]
    n: int = 1
    options: StreamOptions = field(default_factory=StreamOptions)
    with_logprobs: bool = False
    diffusing: bool = False
    has_functions: bool = False
    """The request is in OpenAI's older form, and so is its one call."""
    marks: Json = field(default_factory=dict)
    """Top-level fields for every object."""
    created: int = field(default_factory=lambda: int(time.time()))
    choices: dict[int, ChoiceDelta] = field(default_factory=dict, init=False)
    deadline_met: bool | None = field(default=None, init=False)
    _offsets: Counter[int] = field(default_factory=Counter, init=False)
    _frames: dict[int, str] = field(default_factory=dict, init=False)

    @property
    def is_finished(self) -> bool:
        finished = sum(choice.finish_reason is not None for choice in self.choices.values())
        return finished == self.n * len(self.prompt_lengths)

    def add(self, change: ChoiceDelta) -> None:
        self.choices.setdefault(change.choice, ChoiceDelta(change.choice)).absorb(change)

    def whole(self) -> Json:
        answers = [self.choices[index] for index in sorted(self.choices)]
        choices = [
            self._choice(answer, self._body(answer))
            | self._logprobs(answer, 0)
            | self._ending(answer)
            for answer in answers
        ]
        return self._envelope(self.kind, choices) | {
            "usage": self.usage(),
            "denoising": self._denoising(answers),
        }

    def chunks(self, change: ChoiceDelta) -> list[Json]:
        """Adds it. In order: the role, the text, the finish reason and the usage, where each is due."""
        chunks = []
        if change.choice not in self.choices and self.kind != "text_completion":
            chunks.append(self._chunk(change, {"role": "assistant", "content": ""}))
        self.add(change)
        answer = self.choices[change.choice]
        delta = _reasoning(change)
        if self.diffusing:
            chunks += self._frame(answer)
        elif change.content:
            delta["content"] = change.content
        if change.calls and self.has_functions:
            delta["function_call"] = _call(change.calls[0])["function"]
        elif change.calls:
            delta["tool_calls"] = [{"index": part.number, **_call(part)} for part in change.calls]
        if delta or change.logprobs:
            scores = self._logprobs(change, self._offsets[change.choice])
            self._offsets[change.choice] += sum(characters(p.token) for p in change.logprobs)
            chunks.append(self._chunk(change, delta, scores))
        if change.finish_reason:
            last = self._chunk(change, {}, self._ending(change))
            chunks.append(last | {"denoising": self._denoising([answer])})
        if change.finish_reason and self.options.include_usage and self.is_finished:
            chunks.append(self._envelope(self._chunk_kind, []) | {"usage": self.usage()})
        return chunks

    def usage(self) -> Json:
        prompt = sum(self.prompt_lengths)
        completion = sum(choice.completion_tokens for choice in self.choices.values())
        firsts = [choice for index, choice in self.choices.items() if index % self.n == 0]
        reasoning = sum(choice.reasoning_tokens for choice in self.choices.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.stats.cached_tokens for c in firsts)},
        } | ({"completion_tokens_details": {"reasoning_tokens": reasoning}} if reasoning else {})

    def summary(self) -> Json:
        """For the log. It holds none of the text."""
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
        calls: Json = {
            "content": answer.content or None,
            "tool_calls": list(map(_call, answer.calls)),
        }
        if answer.calls and self.has_functions:
            calls = {
                "content": calls["content"],
                "function_call": _call(answer.calls[0])["function"],
            }
        return {"message": message | _reasoning(answer) | (calls if answer.calls else {})}

    def _ending(self, change: ChoiceDelta) -> Json:
        checks = {"code_checks": change.code._asdict()} if change.code else {}
        is_function = self.has_functions and change.finish_reason == "tool_calls"
        return {"finish_reason": "function_call" if is_function else change.finish_reason, **checks}

    def _frame(self, answer: ChoiceDelta) -> list[Json]:
        """The whole content so far with its draft, if that is news. The last one is always sent."""
        text = answer.content + answer.draft
        if text == self._frames.get(answer.choice, "") and not answer.finish_reason:
            return []
        self._frames[answer.choice] = text
        meta = {
            "diffusion_content": True,
            "diffusion_progress": float(answer.finish_reason is not None),
            "settled": len(answer.content),
            "steps": sum(answer.stats.steps_by_quality.values()),
        }
        return [self._chunk(answer, {"content": text}) | {"diffusion_meta": meta}]

    def _chunk(self, change: ChoiceDelta, delta: Json, fields: Json | None = None) -> Json:
        is_text = self.kind == "text_completion"
        body = {"text": delta.get("content", "")} if is_text else {"delta": delta}
        chunk = self._envelope(self._chunk_kind, [self._choice(change, body) | (fields or {})])
        if self.options.include_usage:
            chunk["usage"] = self.usage() if self.options.continuous_usage_stats else None
        return chunk

    def _choice(self, change: ChoiceDelta, body: Json) -> Json:
        return {"index": change.choice, **body, "logprobs": None, "finish_reason": None}

    def _logprobs(self, change: ChoiceDelta, offset: int) -> Json:
        if not self.with_logprobs:
            return {}
        if self.kind == "text_completion":
            return {"logprobs": for_completion(change.logprobs, offset)}
        return {"logprobs": for_chat(change.logprobs)}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return {**head, "choices": choices, **self.marks}

    def _denoising(self, answers: Sequence[ChoiceDelta]) -> Json:
        by_quality = sum(
            (Counter(answer.stats.steps_by_quality) for answer in answers), Counter[str]()
        )
        tokens, steps = sum(answer.completion_tokens for answer in answers), by_quality.total()
        return {
            "steps": steps,
            "tokens_per_step": round(tokens / max(1, steps), 3),
            "steps_by_quality": dict(by_quality),
            "deadline_met": self.deadline_met,
            "queue_ms": round(max(answer.stats.queue_ms for answer in answers), 1),
            "replica": answers[0].stats.replica,
        }


def _reasoning(change: ChoiceDelta) -> Json:
    """Clients know it by either name."""
    return dict.fromkeys(
        ("reasoning_content", "reasoning") if change.reasoning else (), change.reasoning
    )


def _call(part: CallPart) -> Json:
    if part.id is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": part.id, "type": "function", "function": function}


_LOWEST = -9999.0  # JSON has no infinity.


def for_chat(logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
    def entry(token: bytes, value: float) -> dict[str, Any]:
        return {"token": spelling(token), "logprob": max(_LOWEST, value), "bytes": list(token)}

    content = [
        entry(token, value) | {"top_logprobs": [entry(*other) for other in top]}
        for token, value, top in logprobs
    ]
    return {"content": content, "refusal": None}


def for_completion(logprobs: Sequence[TokenLogprob], offset: int) -> dict[str, Any]:
    """`offset` is where the first token starts, in characters."""
    lengths = (characters(each.token) for each in logprobs)
    return {
        "tokens": [spelling(each.token) for each in logprobs],
        "token_logprobs": [max(_LOWEST, each.value) for each in logprobs],
        "top_logprobs": [
            {spelling(other): max(_LOWEST, odds) for other, odds in (*top, (token, value))}
            for token, value, top in logprobs
        ],
        "text_offset": list(accumulate(lengths, initial=offset))[:-1],
    }


def characters(token: bytes) -> int:
    """How many characters start in it."""
    return sum(not 0x80 <= byte < 0xC0 for byte in token)


def spelling(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
