"""Answers in the shape of OpenAI's `/v1/responses`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mercury_serve.gateway.core.reply import Json
from mercury_serve.gateway.generation import logprobs
from mercury_serve.gateway.generation.blocks import Block, BlockBuilder
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.items import qualified_name
from mercury_serve.protocol.replica import TokenLogprob
from mercury_serve.protocol.responses_api import ResponsesBody

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_ECHOED = {
    "instructions", "previous_response_id", "max_output_tokens", "tool_choice",
    "parallel_tool_calls", "reasoning", "text", "truncation", "metadata", "top_logprobs",
}  # fmt: skip


class Conversation(NamedTuple):
    """Every item that the model is to read for a request that builds on stored responses."""

    items: list[Json]
    size: int
    """In bytes of JSON."""
    sources: frozenset[str]
    """The ids of the stored responses that it is made from."""


class ResponseStore(Protocol):
    async def conversation(self, key: Key | None, body: ResponsesBody) -> Conversation:
        """Fills in what the body refers to. It raises a 404 for what the caller's tenant has not stored."""

    async def keep(
        self,
        key: Key | None,
        answer: "ResponsesBuilder",
        conversation: Conversation | None,
        seconds_left: float,
    ) -> bool:
        """Stores a finished response, and returns whether it did. Its deadline is in `seconds_left`."""


@dataclass(kw_only=True)
class ResponsesBuilder(BlockBuilder):
    """Codex takes each item from its `done` event and the Agents SDK from the last event, so both are whole."""

    body: ResponsesBody
    is_stored: bool = False

    def whole(self) -> Json:
        cut_by = _CUT_BY.get(self.answer.finish_reason or "")
        return self._response("incomplete" if cut_by else "completed") | {
            **self.own_fields(),
            "output": list(map(self._item, self.blocks)),
            "usage": self.input_output_usage(),
            "incomplete_details": cut_by and {"reason": cut_by},
            "store": self.is_stored,
        }

    def closing_chunks(self) -> list[Json]:
        response = self.whole()
        return [{"type": f"response.{response['status']}", "response": response}]

    def _numbered(self, event: Json, number: int) -> Json:
        return event | {"sequence_number": number}

    def error_chunks(self, error: ApiError) -> list[Json]:
        """Clients take only a few codes here, so this server's own goes in `type`."""
        code = _ERROR_CODES.get(error.status, "server_error")
        cause = {"code": code, "type": error.code, "message": error.message, "param": error.param}
        return [
            {"type": "response.failed", "response": self._response("failed") | {"error": cause}}
        ]

    def _started(self) -> list[Json]:
        created = {"type": "response.created", "response": self._response("in_progress")}
        return [created, self._still_working()]

    def _still_working(self) -> Json:
        return {"type": "response.in_progress", "response": self._response("in_progress")}

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.call:
            return [_item_event("added", block, item)]
        part = self._event("content_part.added", block, part=self._part(block))
        return [_item_event("added", block, item | {"content": []}), part]

    def _extended(self, block: Block, text: str, scores: Sequence[TokenLogprob]) -> list[Json]:
        fields = {"logprobs": logprobs.for_chat(scores)} if block.kind == "text" else {}
        return [self._event(f"{_STREAMS[block.kind]}.delta", block, delta=text, **fields)]

    def _closed(self, block: Block) -> list[Json]:
        item, done = self._item(block), f"{_STREAMS[block.kind]}.done"
        if block.call:
            events = [self._event(done, block, arguments=block.text, name=item["name"])]
        else:
            part = self._part(block)
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = [
                self._event(done, block, **fields),
                self._event("content_part.done", block, part=part),
            ]
        return [*events, _item_event("done", block, item)]

    def _response(self, status: str) -> Json:
        extra = self.body.model_extra or {}
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": extra.get("temperature"),
            "top_p": extra.get("top_p"),
            **self.body.model_dump(include=_ECHOED),
            "tools": self.body.echoed_tools,
            **self.extra_fields,
        }

    def _item(self, block: Block, status: str = "") -> Json:
        is_cut = block is self.blocks[-1] and self.answer.finish_reason in _CUT_BY
        head = {
            "id": self._id(block),
            "status": status or ("incomplete" if is_cut else "completed"),
        }
        if block.call:
            functions = self.body.functions.values()
            tool = next(each for each in functions if qualified_name(each) == block.call.name)
            names = {name: tool[name] for name in ("name", "namespace") if tool.get(name)}
            return head | {
                "type": "function_call",
                "call_id": block.call.id,
                "arguments": block.text,
                **names,
            }
        if block.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        return head | {"type": "message", "role": "assistant", "content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        scores = logprobs.for_chat(block.logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix('resp_')}{block.index}"

    def _event(self, name: str, block: Block, /, **fields: object) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return {
            "type": f"response.{name}",
            **place,
            **({} if block.call else {"content_index": 0}),
            **fields,
        }


def _item_event(verb: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{verb}", "output_index": block.index, "item": item}
