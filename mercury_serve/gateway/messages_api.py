"""Answers in the shape of Anthropic's `/v1/messages`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic_core import from_json

from mercury_serve.gateway.core.reply import Json
from mercury_serve.gateway.generation.blocks import Block, BlockBuilder
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.replica import TokenLogprob

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@dataclass(kw_only=True)
class MessagesBuilder(BlockBuilder):
    max_tokens: int | None
    context: int

    def whole(self) -> Json:
        content = list(map(_content, self.blocks))
        return self._message() | {"content": content} | self._stop() | self.own_fields()

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _started(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def _still_working(self) -> Json:
        return {"type": "ping"}

    def _opened(self, block: Block) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        ]

    def _extended(self, block: Block, text: str, scores: Sequence[TokenLogprob]) -> list[Json]:
        kind, name = _DELTAS[block.kind]
        return [
            {
                "type": "content_block_delta",
                "index": block.index,
                "delta": {"type": kind, name: text},
            }
        ]

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def closing_chunks(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [last | self.own_fields(), {"type": "message_stop"}]

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reason, found = _STOP_REASONS[self.answer.finish_reason or "stop"], self.answer.stop_string
        is_full = self.usage()["total_tokens"] >= self.context
        if reason == "max_tokens" and is_full and self.answer.completion_tokens != self.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": "stop_sequence" if found else reason, "stop_sequence": found}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that came from the cache."""
        usage = self.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }


def _content(block: Block) -> Json:
    if block.call:
        arguments = {}
        with suppress(ValueError):  # A call that the token limit cut keeps its finished arguments.
            arguments = from_json(block.text, allow_partial=True, allow_inf_nan=False)
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
