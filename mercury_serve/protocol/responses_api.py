"""The body of OpenAI's `/v1/responses`, and its translation to a chat."""

from typing import Any, Literal, Protocol

from pydantic import Field, PositiveInt, PrivateAttr

from mercury_engines import RequestError
from mercury_serve.protocol.body import ANY, Body, Echoed, Translated
from mercury_serve.protocol.items import Json, as_items, as_messages, qualified_name
from mercury_serve.protocol.messages import MAX_MESSAGES, MAX_TOOLS
from mercury_serve.protocol.requests import TranslatedChat

_HOSTED_SEARCH = ("web_search", "web_search_preview")


class StoredResponses(Protocol):
    """One tenant's stored responses. The methods block, and raise a 404 for what is not there."""

    def conversation(self, response_id: str) -> list[Json]:
        """Returns a response's input and output items, after those of the responses that it continued."""

    def item(self, item_id: str) -> Json: ...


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
    tools: list[Json] = Field([], max_length=MAX_TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field({}, max_length=16)

    _conversation: list[Json] = PrivateAttr([])

    @property
    def conversation(self) -> list[Json]:
        """After `as_request`, every item that the model was given, with the stored ones filled in."""
        return self._conversation

    @property
    def ignored_tools(self) -> list[str]:
        """Agents offer a hosted search by default, and work without it. The reply names what was left out."""
        return [tool["type"] for tool in self.tools if tool.get("type") in _HOSTED_SEARCH]

    @property
    def functions(self) -> list[Json]:
        """The function tools. One from a namespace has that namespace's name in `namespace`."""
        found = []
        for index, tool in enumerate(self.tools):
            members = tool.get("tools") if tool.get("type") == "namespace" else None
            for each in members if isinstance(members, list) else [tool]:
                kind = each.get("type") if isinstance(each, dict) else None
                if kind == "function":
                    found.append(each | {"namespace": members and tool.get("name")})
                elif kind not in _HOSTED_SEARCH:
                    message = f"tools of type {str(kind)!r:.40} are not supported; offer a function"
                    raise RequestError(message, f"tools[{index}].type", "unsupported_parameter")
        return found

    def as_request(self, stored: StoredResponses | None = None) -> TranslatedChat:
        self._conversation = self._resolved(stored)
        system = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        functions = (each | {"name": qualified_name(each)} for each in self.functions)
        chat = {
            "model": self.model,
            "messages": system + as_messages(self._conversation),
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
        return TranslatedChat.parse(self.passing_on(chat), {"messages": "input"})

    def _resolved(self, stored: StoredResponses | None) -> list[Json]:
        def store_for(param: str) -> StoredResponses:
            if stored is None:
                message = (
                    "no response is stored here; send store: false, and the whole conversation"
                )
                raise RequestError(message, param, "unsupported_parameter")
            return stored

        previous = self.previous_response_id
        items = store_for("previous_response_id").conversation(previous) if previous else []
        if len(items) + len(given := as_items(self.input)) > MAX_MESSAGES:
            raise RequestError(f"a conversation may have {MAX_MESSAGES} items at most", "input")
        for item in given:
            is_reference = item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}
            items.append(store_for("input").item(str(item.get("id"))) if is_reference else item)
        return items


def _tool_choice(choice: str | Json) -> Any:
    def named(tool: Any) -> Any:
        is_function = isinstance(tool, dict) and tool.get("type") == "function"
        return (
            {"type": "function", "function": {"name": qualified_name(tool)}}
            if is_function
            else tool
        )

    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        tools = choice.get("tools")
        allowed = {
            "mode": choice.get("mode"),
            "tools": list(map(named, tools)) if isinstance(tools, list) else tools,
        }
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return named(choice)
