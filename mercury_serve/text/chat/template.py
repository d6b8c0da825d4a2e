"""Renders a checkpoint's chat template in a sandbox, the way that transformers does."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mercury_engines import MercuryError, RequestError
from mercury_engines.files import read_text
from mercury_serve.text.chat.formats import GEMMA, HERMES, LLAMA3, SMOLLM2, ChatFormat

Messages = Sequence[Mapping[str, Any]]

# Training tools mark the assistant's spans with these tags. They render as nothing.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _turn(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


# The turns with which a template is probed. Mistral's templates want ids of nine characters.
_POLICY, _NOTE = _turn("system", "a policy"), _turn("system", "a note")
_QUESTION, _SEQUEL = _turn("user", "a question"), _turn("user", "a sequel")
_ANSWER, _ADDITION = _turn("assistant", "an answer"), _turn("assistant", "an addition")
_FUNCTION = {"name": "look_up", "arguments": {"x": 1}}
_CALLS = [{"id": f"call0000{n}", "type": "function", "function": _FUNCTION} for n in (1, 2)]
_CALLING = _turn("assistant", "", tool_calls=_CALLS[:1])
_RESULT = _turn("tool", "a result", tool_call_id="call00001")
_OTHER_RESULT = _turn("tool", "another result", tool_call_id="call00002")
_PARAMETERS = {"type": "object", "properties": {}}
_TOOL = {"name": "look_up", "description": "a purpose", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
_CHAT_ENDING_WITH = {
    "system": [_POLICY],
    "user": [_POLICY, _QUESTION],
    "assistant": [_POLICY, _QUESTION, _ANSWER],
    "tool": [_POLICY, _QUESTION, _CALLING, _RESULT],
}


class ChatTemplate:
    """A compiled Jinja chat template, which can be probed for the turns and the tools that it takes."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        environment.globals.update(
            variables,
            raise_exception=_raise,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
        )
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise MercuryError(f"the chat template is not valid: {error}") from error
        self.source = source
        self._shows_system: dict[tuple[str, bool], bool] = {}

    def render(
        self,
        messages: Messages,
        tools: Messages = (),
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """`options` are the template's own switches, such as `enable_thinking`."""
        given = {
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
            "tools": tools or None,
        }
        if taken := sorted((options or {}).keys() & {*given, *self._template.globals}):
            message = f"chat_template_kwargs cannot set {taken[0]}"
            raise RequestError(message, "chat_template_kwargs")
        try:
            return self._template.render({"documents": None, **(options or {}), **given})
        except Exception as error:  # A template is a program, and may raise anything on odd values.
            message = f"the model's chat template refused the messages: {error}"
            raise RequestError(message, "messages") from error

    def shows_system(self, last_role: str = "user", with_tools: bool = False) -> bool:
        """Some templates have no system turn, and Mistral's shows it only if the user speaks last."""
        if (case := (last_role, with_tools)) not in self._shows_system:
            rendered = self._probe(_CHAT_ENDING_WITH[last_role], _TOOLS if with_tools else ())
            self._shows_system[case] = _POLICY["content"] in rendered
        return self._shows_system[case]

    @cached_property
    def has_late_system(self) -> bool:
        """Whether every system turn is shown in its place, also among others, where agents put reminders."""
        return self._shows([_POLICY, _NOTE, _QUESTION, _NOTE, _SEQUEL, _ANSWER, _NOTE, _QUESTION])

    @cached_property
    def refused_pairs(self) -> frozenset[tuple[str, str]]:
        """The roles that may not follow one another, in a template that wants strict turns."""
        chats = {
            ("user", "user"): [_QUESTION, _SEQUEL],
            ("assistant", "assistant"): [_QUESTION, _ANSWER, _ADDITION, _SEQUEL],
            ("tool", "user"): [_QUESTION, _CALLING, _RESULT, _SEQUEL],
        }
        return frozenset(
            pair
            for pair, chat in chats.items()
            if not (self._shows(chat) or self._shows([_POLICY, *chat]))
        )

    @cached_property
    def has_parallel_calls(self) -> bool:
        calling = _CALLING | {"tool_calls": _CALLS}
        return self._shows([_QUESTION, calling, _RESULT, _OTHER_RESULT])

    @cached_property
    def turn_markup(self) -> str:
        """Sample chats, which hold all that the template writes around the turns of each role."""
        chats = (
            [_QUESTION, _ANSWER, _SEQUEL],
            [_POLICY, _QUESTION],
            [_QUESTION, _ANSWER, _NOTE, _SEQUEL],
            [_QUESTION, _ANSWER, _RESULT, _SEQUEL],
        )
        return "\n".join(self._probe(chat, add_generation_prompt=False) for chat in chats)

    @cached_property
    def native_format(self) -> ChatFormat | None:
        """The form in which the template writes calls, if it also lists tools and shows their results."""
        rendered = self._probe([_QUESTION, _CALLING, _RESULT], _TOOLS)
        if not ("a purpose" in rendered and "a result" in rendered):
            return None
        if f"{GEMMA.call.open}{GEMMA.head_of('look_up')}{{x:1}}" in rendered:
            return GEMMA
        forms = (HERMES, LLAMA3, SMOLLM2)
        return next((form for form in forms if form.calls_text([_FUNCTION]) in rendered), None)

    @cached_property
    def chat_format(self) -> ChatFormat:
        """SmolLM2's template has no tools, but its default system message names the model."""
        return self.native_format or (SMOLLM2 if "SmolLM" in self._probe([_QUESTION]) else HERMES)

    def _shows(self, messages: Messages) -> bool:
        """Whether the template takes these turns, and writes the text of each in their order."""
        in_order = ".*".join(turn["content"] for turn in messages if turn["content"])
        rendered = self._probe(messages, _TOOLS if _RESULT in messages else ())
        return re.search(in_order, rendered, re.DOTALL) is not None

    def _probe(
        self, messages: Messages, tools: Messages = (), add_generation_prompt: bool = True
    ) -> str:
        try:
            return self.render(messages, tools, None, add_generation_prompt)
        except RequestError:
            return ""


def template_source(given: str) -> str:
    """Takes a template, or the path of a file that holds one."""
    return given if "{{" in given or "{%" in given else read_text(Path(given).expanduser())


def read_template(
    folder: Path, tokenizer_config: Mapping[str, Any], replacement: str | None
) -> ChatTemplate | None:
    path = folder / "chat_template.jinja"
    if replacement:
        source: Any = template_source(replacement)
        if "messages" not in source:
            raise MercuryError("chat_template must be a Jinja template that reads `messages`")
    else:
        source = read_text(path) if path.exists() else tokenizer_config.get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    if not source:
        return None
    tokens = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in tokenizer_config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    return ChatTemplate(source, tokens)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
