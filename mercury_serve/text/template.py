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
from mercury_serve.text.chat_formats import GEMMA, HERMES, LLAMA3, SMOLLM2, ChatFormat

Messages = Sequence[Mapping[str, Any]]

# Training tools mark the assistant's spans with these tags. They render as nothing.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_QUESTION = {"role": "user", "content": "?"}


class ChatTemplate:
    """A compiled Jinja chat template, which can be probed for its support of system turns and tools."""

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

    @cached_property
    def has_system(self) -> bool:
        return "<policy>" in self._probe([{"role": "system", "content": "<policy>"}, _QUESTION])

    @cached_property
    def has_late_system(self) -> bool:
        """Whether a system turn may follow others, where agents put their reminders."""
        answer, reminder = (
            {"role": "assistant", "content": "!"},
            {"role": "system", "content": "<note>"},
        )
        return "<note>" in self._probe([_QUESTION, answer, reminder, _QUESTION])

    @cached_property
    def native_format(self) -> ChatFormat | None:
        """The form in which the template writes calls, if it also lists tools and shows their results."""
        function = {"name": "look_up", "arguments": {"x": 1}}
        call = {"id": "call00001", "type": "function", "function": function}
        turns: Messages = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "a result", "tool_call_id": call["id"]},
        ]
        parameters = {"type": "object", "properties": {}}
        tool = {"name": "look_up", "description": "a purpose", "parameters": parameters}
        rendered = self._probe(turns, [{"type": "function", "function": tool}])
        if not ("a purpose" in rendered and "a result" in rendered):
            return None
        if f"{GEMMA.call.open}{GEMMA.head_of('look_up')}{{x:1}}" in rendered:
            return GEMMA
        forms = (HERMES, LLAMA3, SMOLLM2)
        return next((form for form in forms if form.calls_text([function]) in rendered), None)

    @cached_property
    def chat_format(self) -> ChatFormat:
        """SmolLM2's template has no tools, but its default system message names the model."""
        return self.native_format or (SMOLLM2 if "SmolLM" in self._probe([_QUESTION]) else HERMES)

    def _probe(self, messages: Messages, tools: Messages = ()) -> str:
        try:
            return self.render(messages, tools)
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
