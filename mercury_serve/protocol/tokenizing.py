"""The bodies of `/tokenize` and `/detokenize`, as vLLM has them."""

from typing import Self

from pydantic import Field, model_validator

from mercury_serve.protocol.body import Body, invalid
from mercury_serve.protocol.messages import MOST_MESSAGES, MOST_TOOLS, Message, Tool
from mercury_serve.protocol.requests import TemplateOptions


class TokenizeRequest(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(
        None, min_length=1, max_length=MOST_MESSAGES, fail_fast=True
    )
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    chat_template_kwargs: TemplateOptions = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("give either prompt or messages")
        return self


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)
