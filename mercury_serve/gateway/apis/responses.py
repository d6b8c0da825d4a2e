"""OpenAI's `/v1/responses`: its body, which is translated to a chat, and its reply, which may be stored."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from mercury_engines import RequestError
from mercury_serve.gateway.apis.chat import TranslatedHandler
from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.post import Post
from mercury_serve.gateway.core.reply import Reply, read_input_output
from mercury_serve.gateway.core.threads import lane_for
from mercury_serve.gateway.generation import logprobs
from mercury_serve.gateway.generation.blocks import AnswerBlock, BlockReply
from mercury_serve.protocol.access import tenant_of
from mercury_serve.protocol.body import ANY, Body, Echoed, Json, Translated
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.field_names import FieldNames
from mercury_serve.protocol.items import as_items, as_messages, is_reference, qualified_name
from mercury_serve.protocol.messages import MAX_AGENT_TOOLS
from mercury_serve.protocol.replica import TokenLogprob
from mercury_serve.protocol.requests import TranslatedChat
from mercury_serve.store.response_rows import as_row
from mercury_serve.text.prompts import Prompt

# Tools that OpenAI runs on its own servers. The name of one may end with a date.
_READING_CALLERS_DATA = ("file_search", "mcp")
_HOSTED = (
    "web_search", "image_generation", "code_interpreter", "tool_search", "programmatic_tool_calling",
    "clock", *_READING_CALLERS_DATA,
)  # fmt: skip
_TOOL_KEYS = ("type", "name", "description", "parameters", "strict", "tools")
_FIELD_NAMES = {
    "messages*": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
    "verbosity": "text.verbosity",
    "tool_choice.function": "tool_choice",
    "tool_choice.allowed_tools*": "tool_choice",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_ECHOED = {
    "instructions", "previous_response_id", "max_output_tokens", "tool_choice",
    "parallel_tool_calls", "reasoning", "text", "truncation", "metadata", "top_logprobs",
}  # fmt: skip

Keep = Callable[[Callable[[], Json], float], Awaitable[bool]]
"""`ResponseStore.keep`, for one caller and conversation."""


class Reasoning(Echoed):
    effort: str | None = None


class TextOptions(Body):
    format: Json = {"type": "text"}
    verbosity: str | None = None

    @property
    def response_format(self) -> Json:
        if self.format.get("type") != "json_schema":
            return self.format
        schema = {name: value for name, value in self.format.items() if name != "type"}
        return {"type": "json_schema", "json_schema": schema}


class ResponsesBody(Translated):
    neutral = {
        "background": (False,),
        "client_metadata": (ANY,),
        "max_tool_calls": (ANY,),  # It counts only the calls of hosted tools.
        "stream_options": (ANY,),
    }

    model: str
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=128)
    store: bool = True
    max_output_tokens: PositiveInt | None = None
    tools: list[Json] = Field([], max_length=MAX_AGENT_TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field({}, max_length=16)

    @property
    def items(self) -> list[Json]:
        """This turn's own input. A reference in it is still a reference."""
        return as_items(self.input)

    @property
    def stored_param(self) -> str | None:
        """The field that refers to a stored response, if any does."""
        if self.previous_response_id:
            return "previous_response_id"
        has_reference = isinstance(self.input, list) and any(map(is_reference, self.input))
        return "input" if has_reference else None

    @property
    def ignored_tools(self) -> list[str]:
        return [tool["type"] for tool in self.tools if _is_hosted(tool)]

    @property
    def echoed_tools(self) -> list[Json]:
        """The tools as the reply repeats them, and as it is stored: without keys that nothing reads."""
        return [tool if _is_hosted(tool) else _known_keys(tool) for tool in self.tools]

    @property
    def functions(self) -> dict[str, Json]:
        """The function tools by their path in the body. One from a namespace names it in `namespace`."""
        found = {}
        for path, tool, namespace in self._each_tool():
            if isinstance(tool, dict) and tool.get("type") == "function":
                found[path] = tool | {"namespace": namespace}
            elif not _is_hosted(tool):
                raise _unsupported(tool, path)
        # An answer that was to come from the caller's own data, and from nothing else, would be made up.
        for path, tool, _ in () if found else self._each_tool():
            if tool["type"] in _READING_CALLERS_DATA:
                raise _unsupported(tool, path)
        return found

    def _each_tool(self) -> Iterator[tuple[str, Any, Any]]:
        for index, tool in enumerate(self.tools):
            if tool.get("type") == "namespace" and isinstance(members := tool.get("tools"), list):
                for at, member in enumerate(members):
                    yield f"tools[{index}].tools[{at}]", member, tool.get("name")
            else:
                yield f"tools[{index}]", tool, None

    def as_chat(self, conversation: Sequence[Json] | None = None) -> TranslatedChat:
        """`conversation` is every item that the model is to read, with the stored ones filled in."""
        if conversation is None and self.stored_param:
            message = "no response is stored here; send store: false, and the whole conversation"
            raise RequestError(message, self.stored_param, "unsupported_parameter")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        functions = (each | {"name": qualified_name(each)} for each in self.functions.values())
        chat = {
            "model": self.model,
            "messages": system + as_messages(self.items if conversation is None else conversation),
            "tools": [{"type": "function", "function": each} for each in functions],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.response_format,
            "verbosity": self.text.verbosity,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
            "truncation": self.truncation,
            "cap": self.max_output_tokens,
        }
        return TranslatedChat.parse(self.passing_on(chat), self.field_names)

    @property
    def field_names(self) -> FieldNames:
        paths = enumerate(self.functions)
        return _FIELD_NAMES | {f"tools[{index}].function": path for index, path in paths}


def _is_hosted(tool: Any) -> bool:
    return isinstance(tool, dict) and str(tool.get("type")).startswith(_HOSTED)


def _known_keys(tool: Json) -> Json:
    known = {name: tool[name] for name in _TOOL_KEYS if name in tool}
    if tool["type"] == "namespace":
        return known | {"tools": list(map(_known_keys, tool["tools"]))}
    return {name: value for name, value in known.items() if name != "tools"}


def _unsupported(tool: Any, path: str) -> RequestError:
    kind = tool.get("type") if isinstance(tool, dict) else None
    message = f"tools of type {str(kind)!r:.40} are not supported; offer a function"
    return RequestError(message, f"{path}.type", "unsupported_parameter")


def _tool_choice(choice: str | Json) -> Any:
    def named(tool: Any) -> Any:
        is_function = isinstance(tool, dict) and tool.get("type") == "function"
        return (
            {"type": "function", "function": {"name": qualified_name(tool)}}
            if is_function
            else tool
        )

    if _is_hosted(choice):
        message = "tool_choice demands a hosted tool, and this server runs none"
        raise RequestError(message, "tool_choice", "unsupported_parameter")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        tools = choice.get("tools")
        if isinstance(tools, list):
            tools = [named(tool) for tool in tools if not _is_hosted(tool)]
        allowed = {"mode": choice.get("mode"), "tools": tools}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return named(choice)


@dataclass(frozen=True)
class ResponsesHandler(TranslatedHandler[ResponsesBody]):
    keep: Keep | None = None

    body_type = ResponsesBody
    read_usage = staticmethod(read_input_output)

    @classmethod
    async def receive(cls, post: Post, default_model: str | None = None) -> tuple[Self, int]:
        """Fills in the stored items that the body refers to."""

        def parse(raw: Any) -> tuple[ResponsesBody, TranslatedChat | None]:
            lacks_model = default_model and isinstance(raw, dict) and raw.get("model") is None
            body = ResponsesBody.parse(raw | {"model": default_model} if lacks_model else raw)
            return body, None if post.store and body.stored_param else body.as_chat()

        original, chat = await post.read(parse)
        store, size, sources = post.store, len(post.data), frozenset[str]()
        if chat is None:
            assert store is not None
            await post.account.require_room()
            previous, limit = original.previous_response_id, post.catalogue.settings.max_body_bytes
            items, stored_size, sources = await store.read(
                post.key, lambda turns: turns.conversation(previous, original.items, limit)
            )
            size += stored_size
            chat = await lane_for(size).run(tenant_of(post.key), original.as_chat, items)
        keep = partial(store.keep, post.key, sources) if store and original.store else None
        return cls(chat, original, keep), size

    def reply(self, model: ModelFront, prompts: list[Prompt]) -> Reply:
        return ResponsesReply(model, prompts[0], self)


async def count_input_tokens(post: Post) -> Json:
    first_model = next(iter(post.catalogue.visible(post.key)), None)
    handler, size = await ResponsesHandler.receive(post, first_model)
    return {"object": "response.input_tokens", "input_tokens": await handler.num_tokens(post, size)}


class ResponsesReply(BlockReply):
    """Codex takes each item from its `done` event and the Agents SDK from the last event, so both are whole."""

    id_prefix = "resp_"

    def __init__(self, model: ModelFront, prompt: Prompt, handler: ResponsesHandler) -> None:
        super().__init__(model, prompt.num_tokens, handler.extra_fields(prompt))
        self._body, self._keep, self._is_stored = handler.original, handler.keep, False

    async def finish(self, seconds_left: float) -> None:
        def row() -> Json:
            return as_row(self._body.items, self.whole(), self._body.previous_response_id or None)

        if self._keep:
            self._is_stored = await self._keep(row, seconds_left)

    def whole(self) -> Json:
        cut_by = _CUT_BY.get(self.answer.finish_reason or "")
        return self._response("incomplete" if cut_by else "completed") | {
            **self.own_fields(),
            "output": list(map(self._item, self.blocks)),
            "usage": self.usage().as_input_output(),
            "incomplete_details": cut_by and {"reason": cut_by},
            "store": self._is_stored,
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

    def _opened(self, block: AnswerBlock) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.call:
            return [_item_event("added", block, item)]
        part = self._event("content_part.added", block, part=self._part(block))
        return [_item_event("added", block, item | {"content": []}), part]

    def _extended(
        self, block: AnswerBlock, text: str, scores: Sequence[TokenLogprob]
    ) -> list[Json]:
        fields = {"logprobs": logprobs.for_chat(scores)} if block.kind == "text" else {}
        return [self._event(f"{_STREAMS[block.kind]}.delta", block, delta=text, **fields)]

    def _closed(self, block: AnswerBlock) -> list[Json]:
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
        extra = self._body.model_extra or {}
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
            **self._body.model_dump(include=_ECHOED),
            "tools": self._body.echoed_tools,
            **self.extra_fields,
        }

    def _item(self, block: AnswerBlock, status: str = "") -> Json:
        is_cut = block is self.blocks[-1] and self.answer.finish_reason in _CUT_BY
        head = {
            "id": self._id(block),
            "status": status or ("incomplete" if is_cut else "completed"),
        }
        if block.call:
            functions = self._body.functions.values()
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

    def _part(self, block: AnswerBlock) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        scores = logprobs.for_chat(block.logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}

    def _id(self, block: AnswerBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix('resp_')}{block.index}"

    def _event(self, name: str, block: AnswerBlock, /, **fields: object) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return {
            "type": f"response.{name}",
            **place,
            **({} if block.call else {"content_index": 0}),
            **fields,
        }


def _item_event(verb: str, block: AnswerBlock, item: Json) -> Json:
    return {"type": f"response.output_item.{verb}", "output_index": block.index, "item": item}
