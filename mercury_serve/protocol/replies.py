"""Shapes deltas as OpenAI's completion objects and stream chunks."""

import time
from dataclasses import dataclass, field
from typing import Any

from mercury_serve.protocol.generation import Delta, Ending
from mercury_serve.protocol.requests import StreamOptions

Json = dict[str, Any]

DUMMY_WARNING = "the weights are random (load_format is dummy), so answers mean nothing"


@dataclass(frozen=True)
class Reply:
    id: str
    model: str
    chat: bool
    prompt_tokens: int
    options: StreamOptions
    marks: Json
    """Top-level fields for every object."""
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, answer: Delta) -> Json:
        assert answer.ending is not None
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        content: Json = {"message": message} if self.chat else {"text": answer.text}
        return self._envelope("chat.completion", [_choice(content, answer.ending)]) | {
            "usage": self._usage(answer),
            "denoising": _denoising(answer.ending),
        }

    def chunks(self, delta: Delta, first: bool) -> list[Json]:
        """In order: the role, the text, the finish reason and the usage, where each is due."""
        chunks = []
        if first and self.chat:
            chunks.append(self._chunk({"role": "assistant", "content": ""}, Delta("", 0)))
        if delta.text:
            chunks.append(self._chunk({"content": delta.text}, delta))
        if delta.ending:
            chunks.append(
                self._chunk({}, delta, delta.ending) | {"denoising": _denoising(delta.ending)}
            )
            if self.options.include_usage:
                chunks.append(
                    self._envelope("chat.completion.chunk", []) | {"usage": self._usage(delta)}
                )
        return chunks

    def _chunk(self, change: Json, delta: Delta, ending: Ending | None = None) -> Json:
        content = {"delta": change} if self.chat else {"text": change.get("content", "")}
        chunk = self._envelope("chat.completion.chunk", [_choice(content, ending)])
        if self.options.include_usage:
            chunk["usage"] = self._usage(delta) if self.options.continuous_usage_stats else None
        return chunk

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        kind = chat_object if self.chat else "text_completion"
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
            **self.marks,
        }

    def _usage(self, delta: Delta) -> Json:
        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": delta.completion_tokens,
            "total_tokens": self.prompt_tokens + delta.completion_tokens,
        }
        if delta.ending:
            usage["prompt_tokens_details"] = {"cached_tokens": delta.ending.cached_tokens}
        return usage


def _choice(content: Json, ending: Ending | None) -> Json:
    return {
        "index": 0,
        **content,
        "logprobs": None,
        "finish_reason": ending.reason if ending else None,
    }


def _denoising(ending: Ending) -> Json:
    steps = sum(ending.steps_by_quality.values())
    return {
        "steps": steps,
        "tokens_per_step": round(ending.completion_tokens / steps, 3),
        "steps_by_quality": dict(ending.steps_by_quality),
        "deadline_met": ending.deadline_met,
        "queue_ms": round(ending.queue_ms, 1),
        "replica": ending.replica,
    }
