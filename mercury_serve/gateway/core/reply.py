"""A `Reply` gathers what the choices of one request gain. Each API's subclass gives that its own shape."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from mercury_engines.state.request import Score
from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.objectives import NAMES, Objectives
from mercury_serve.protocol.replica import CodeReport, RequestStats, TokenLogprob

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
    masks: Sequence[tuple[int, int]] = ()
    """The parts of `draft` that are only the guesses for masks."""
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
        self.completion_tokens, self.masks = later.completion_tokens, later.masks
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

    def fault(self) -> Json:
        return {"schema_error": self.schema_error} if self.schema_error else {}


class Usage(NamedTuple):
    """A request's tokens. `cached` is a part of `prompt`, and `reasoning` of `completion`."""

    prompt: int
    cached: int
    completion: int
    reasoning: int = 0

    @property
    def total(self) -> int:
        return self.prompt + self.completion

    def as_chat(self) -> Json:
        details = {"completion_tokens_details": {"reasoning_tokens": self.reasoning}}
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.total,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        } | (details if self.reasoning else {})

    def as_input_output(self) -> Json:
        """Returns it under the names of OpenAI's newer routes."""
        return {
            "input_tokens": self.prompt,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": 0},
            "output_tokens": self.completion,
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
            "total_tokens": self.total,
        }


def read_input_output(usage: Json) -> Json | None:
    """Gives the chats' names to what `Usage.as_input_output` wrote. For any other usage it returns None."""
    if "input_tokens_details" not in usage:
        return None
    return {
        "prompt_tokens": usage["input_tokens"],
        "prompt_tokens_details": usage["input_tokens_details"],
        "completion_tokens": usage["output_tokens"],
        "completion_tokens_details": usage["output_tokens_details"],
    }


class Reply(ABC):
    """A subclass gives `id_prefix` and `whole`, and `chunks` if its API streams."""

    id_prefix: ClassVar[str]

    def __init__(
        self,
        model: ModelFront,
        prompt_lengths: Sequence[int],
        n: int = 1,
        extra: Json | None = None,
    ) -> None:
        """Each prompt has `n` adjacent choices. `extra` holds top-level fields for the reply and its chunks."""
        self.id, self.created = self.id_prefix + uuid.uuid4().hex, int(time.time())
        self.model, self.extra_fields = model.name, model.extra_fields | (extra or {})
        self.prompt_lengths, self.n = prompt_lengths, n
        self.choices: dict[int, ChoiceDelta] = {}
        self.verdicts: Mapping[str, bool] = {}

    @abstractmethod
    def whole(self) -> Json:
        """Returns the body of an unstreamed reply."""

    def add(self, delta: ChoiceDelta) -> None:
        self.choices.setdefault(delta.choice, ChoiceDelta(delta.choice)).merge(delta)

    def chunks(self, delta: ChoiceDelta) -> list[Json]:
        """Adds the delta, and returns the chunks of the stream that are now due."""
        self.add(delta)
        return []

    async def finish(self, seconds_left: float) -> None:  # noqa: B027
        """Is awaited when a live request's answer is whole. Its deadline is in `seconds_left`."""

    def closing_chunks(self) -> list[Json]:
        """Returns what follows the last delta's chunks, once the request's outcome is known."""
        return []

    def error_chunks(self, error: ApiError) -> list[Json]:
        """Returns what ends a stream that fails."""
        return [error.body()]

    def encoded(self, chunks: Sequence[Json], is_last: bool = False) -> bytes:
        events = b"".join(map(server_sent_event, chunks))
        return events + b"data: [DONE]\n\n" if is_last else events

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    @property
    def is_finished(self) -> bool:
        finished = sum(choice.finish_reason is not None for choice in self.choices.values())
        return finished == self.n * len(self.prompt_lengths)

    def judge(self, objectives: Objectives, taken: Objectives) -> None:
        self.verdicts = objectives.verdicts(taken)

    def usage(self) -> Usage:
        return Usage(
            sum(self.prompt_lengths),
            sum(each.stats.cached_tokens for at, each in self.choices.items() if at % self.n == 0),
            sum(each.completion_tokens for each in self.choices.values()),
            sum(each.reasoning_tokens for each in self.choices.values()),
        )

    def own_fields(self) -> Json:
        """Returns what this server adds to a finished reply that has no list of choices."""
        answers = list(self.choices.values())
        return {"denoising": self._denoising(answers), **answers[0].fault(), **self.extra_fields}

    def summary(self) -> Json:
        """Returns the figures for the request's log line. They include none of the text."""
        usage = self.usage()
        counts = {"prompt_tokens": usage.prompt, "completion_tokens": usage.completion}
        denoising = self._denoising(list(self.choices.values())) if self.choices else {}
        return {"completion_id": self.id, **counts, "cached_tokens": usage.cached, **denoising}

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
