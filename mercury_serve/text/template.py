"""Renders a checkpoint's chat template, in a sandbox, the way its authors' tools do."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mercury_engines import MercuryError, RequestError

Messages = Sequence[Mapping[str, str]]

# Training tools mark the assistant's spans with these tags. They render as nothing.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class ChatTemplate:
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
            raise MercuryError(f"the model's chat template is not valid: {error}") from error

    def render(self, messages: Messages) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except TemplateError as error:
            raise RequestError(
                f"the model's chat template refused the messages: {error}", "messages"
            ) from error


def read_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> ChatTemplate | None:
    path = folder / "chat_template.jinja"
    source = (
        path.read_text(encoding="utf-8-sig")
        if path.exists()
        else tokenizer_config.get("chat_template")
    )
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
