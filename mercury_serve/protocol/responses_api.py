"""The body of OpenAI's `/v1/responses`, and its translation to a chat."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, PositiveInt

from mercury_engines import RequestError
from mercury_serve.protocol.body import ANY, Body, Echoed, Translated
from mercury_serve.protocol.field_names import FieldNames
from mercury_serve.protocol.items import Json, as_items, as_messages, is_reference, qualified_name
from mercury_serve.protocol.messages import MAX_AGENT_TOOLS
from mercury_serve.protocol.requests import TranslatedChat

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

    def as_request(self, conversation: Sequence[Json] | None = None) -> TranslatedChat:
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
            "original": self,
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
