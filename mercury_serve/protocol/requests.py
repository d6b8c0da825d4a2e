"""The HTTP bodies that several APIs build on, and those of tokenising. docs/api.md describes their fields.

The models have comments instead of docstrings, because pydantic would publish a docstring in /openapi.json.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mercury_engines import RequestError, Sampling
from mercury_engines.sampling import Order, Preset, Quality, Schedule, is_below
from mercury_serve.protocol.body import ANY, Body, Echoed, invalid
from mercury_serve.protocol.field_names import FieldNames
from mercury_serve.protocol.formats import (
    Choices,
    Format,
    Glossary,
    Language,
    ResponseFormat,
    Schema,
    StructuredOutputs,
)
from mercury_serve.protocol.messages import (
    MAX_AGENT_TOOLS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Function,
    FunctionName,
    Message,
    Tool,
    ToolChoice,
)

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_CHOICES = 128

_SAMPLING_FIELDS = {
    "temperature", "top_p", "seed", "ignore_eos", "min_p", "min_tokens",
    "presence_penalty", "frequency_penalty", "repetition_penalty",
    "denoising_steps", "threshold", "schedule", "order", "refine_steps", "cache",
    "factor", "credit", "editing_threshold",
}  # fmt: skip
_LANGUAGES = {"py": "python", "js": "javascript", "ts": "typescript", "golang": "go", "c++": "cpp"}
_ALIASES = {"reasoning_effort": {"xhigh": "high", "max": "high"}, "code_language": _LANGUAGES}
# Chats honour these fields, so none of their values is neutral there.
_CHAT_ONLY = (
    "tool_choice",
    "parallel_tool_calls",
    "add_generation_prompt",
    "continue_final_message",
)
_THINKING_TOKENS = {"none": 0, "minimal": 0, "instant": 0, "low": 1024, "medium": 4096}
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TemplateOptions = dict[Annotated[str, Field(max_length=64)], Any]


class StreamOptions(Body):
    neutral = {"include_obfuscation": (ANY,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


# What any API's request says of where it runs, and how urgently.
# `GenerationRequest` has these fields too, but not first, and /openapi.json keeps their order.
class ModelRequest(Body):
    model: str
    priority: Int64 = 0
    cache_salt: str = Field("", max_length=1024)
    deadline_ms: float | None = Field(None, gt=0)


# The fields that every completion route shares: OpenAI's, vLLM's, Inception's and this server's own.
class GenerationRequest(Body):
    neutral = {
        "n": (1,),
        "best_of": (1,),
        "min_tokens": (0,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "echo": (False,),
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "modalities": (["text"],),
        "store": (ANY,),
        "diffusing": (False,),
        "credit": (False,),
        "parallel_tool_calls": (ANY,),
        "user": (ANY,),
        "metadata": (ANY,),
        "safety_identifier": (ANY,),
        "service_tier": (ANY,),
        "prompt_cache_key": (ANY,),
        "request_id": (ANY,),
        "prompt_cache_retention": (ANY,),
        "prompt_cache_options": (ANY,),
        "verbosity": ("medium",),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "use_beam_search": (False,),
        "length_penalty": (ANY,),  # It acts only on a beam search.
        "early_stopping": (ANY,),
        "spaces_between_special_tokens": (ANY,),
        "guided_decoding_backend": (ANY,),
        "mm_processor_kwargs": (ANY,),
        "media_io_kwargs": (ANY,),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "include_reasoning": (True,),
        "bad_words": ([],),
        "logits_processors": ([],),
        "documents": ([],),
        "functions": ([],),
        "kv_transfer_params": ({},),
        "vllm_xargs": ({},),
    }

    model: str
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: Int64 | None = None
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_STRINGS)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] = Field([], fail_fast=True)
    prompt_logprobs: TopLogprobs | None = None
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    priority: Int64 = 0
    prediction: Prediction | None = None
    cache_salt: str = Field("", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    realtime: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    code_language: Language | None = None
    glossary: Glossary | None = None

    quality: Quality | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "instant"] | None = None
    min_quality: Quality | None = None
    deadline_ms: float | None = Field(None, gt=0)
    ttft_ms: float | None = Field(None, gt=0)
    tpot_ms: float | None = Field(None, gt=0)
    preset: Preset | None = None
    denoising_steps: int | None = Field(None, ge=1, le=1024)
    threshold: float | None = Field(None, ge=0, le=1)
    factor: float | None = Field(None, gt=0)
    credit: bool | None = None
    editing_threshold: float | None = Field(None, ge=0, le=1)
    schedule: Schedule | None = None
    order: Order | None = None
    refine_steps: int | None = Field(None, ge=0, le=1024)
    cache: Literal["prefix", "dual"] | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        strings = [stop] if isinstance(stop, str) else stop
        return [each for each in strings if each != ""] if isinstance(strings, list) else strings

    @model_validator(mode="before")
    @classmethod
    def _drop_best_of_equal_to_n(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and "best_of" in raw and raw["best_of"] == raw.get("n"):
            return raw | {"best_of": None}
        return raw

    @field_validator(*_ALIASES, mode="before")
    @classmethod
    def _resolve_alias(cls, name: Any, info: ValidationInfo) -> Any:
        if not isinstance(name, str):
            return name
        return _ALIASES[info.field_name or ""].get(name.lower(), name.lower())

    @property
    def num_logprobs(self) -> int | None:
        """How many alternatives to list with each token, or None if no logprobs were asked for."""
        return None

    @property
    def num_prompt_logprobs(self) -> int | None:
        """The same for the prompt's tokens."""
        return self.prompt_logprobs

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def token_cap(self) -> int | None:
        """A limit that gives way to the room that the prompt leaves, whereas `token_limit` must fit."""
        return None

    @property
    def generates(self) -> bool:
        """False if the prompt is only to be read, for its scores or to fill the prefix cache."""
        return self.max_tokens != 0

    @property
    def has_grammar(self) -> bool:
        return bool(self._formats())

    def format(self) -> Format | None:
        """Returns the structured-output constraint, if any. At most one field may give one."""
        asked = self._formats()
        if len(asked) > 1:
            param = asked[1].param
            raise RequestError(f"{param} cannot be combined with {asked[0].param}", param)
        return asked[0] if asked else None

    def _formats(self) -> list[Format]:
        given = [
            *(self.response_format.formats() if self.response_format else ()),
            *(self.structured_outputs.formats() if self.structured_outputs else ()),
            Format("json", self.guided_json, "guided_json"),
            Format("regex", self.guided_regex, "guided_regex"),
            Format("choice", self.guided_choice, "guided_choice"),
        ]
        return [each for each in given if each.value is not None]

    @property
    def asked_quality(self) -> Quality | None:
        """The rung that was asked for. Inception's `reasoning_effort: instant` also names one."""
        if self.reasoning_effort != "instant":
            return self.quality
        if self.quality not in (None, "instant"):
            message = "reasoning_effort instant is a quality, and quality names another"
            raise RequestError(message, "reasoning_effort")
        return "instant"

    def with_defaults(self, defaults: Mapping[str, float], max_output_tokens: int | None) -> Self:
        """Fills in defaults, except `max_tokens`, which must later fit the room that each prompt leaves."""
        not_defaulted = {*self.model_fields_set, "max_tokens"}
        if self.preset:
            not_defaulted.add("temperature")
        update = {name: value for name, value in defaults.items() if name not in not_defaulted}
        if self.token_limit and max_output_tokens:
            update["max_completion_tokens"] = min(self.token_limit, max_output_tokens)
        return self.model_copy(update=update) if update else self

    def sampling(self) -> Sampling:
        """Converts the fields to the engine's sampling parameters."""
        quality = self.asked_quality or "high"
        if self.min_quality and is_below(quality, self.min_quality):
            raise RequestError(f"min_quality is above quality, which is {quality}", "min_quality")
        if self.refine_steps and self.denoising_steps and self.refine_steps >= self.denoising_steps:
            message = "refine_steps must be below denoising_steps, which counts them"
            raise RequestError(message, "refine_steps")
        settings = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        settings.update(
            max_new_tokens=self.token_limit,
            top_k=max(0, self.top_k),
            quality=quality,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            logprobs=self.num_logprobs,
        )
        if self.top_p == 0:
            settings.update(top_p=1.0, temperature=0.0)
        if self.preset:
            return Sampling.from_preset(self.preset, **settings)
        return Sampling(**settings)


class ChatRequest(GenerationRequest):
    neutral = {
        name: values for name, values in GenerationRequest.neutral.items() if name not in _CHAT_ONLY
    } | {"reasoning_summary_wait": (ANY,), "add_special_tokens": (False,)}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    functions: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    function_call: Literal["none", "auto"] | FunctionName = "auto"
    verbosity: Literal["low", "high"] | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: TemplateOptions = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    diffusing: bool = False
    reasoning_summary: bool = False

    @field_validator(
        "tool_choice",
        mode="before",
        json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice,
    )
    @classmethod
    def _expand_tool_choice(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @model_validator(mode="after")
    def _functions_as_tools(self) -> Self:
        """Converts OpenAI's legacy `functions`, which allow one call at most, to `tools`."""
        if self.functions and self.tools:
            raise invalid("give either tools or functions")
        if self.functions:
            self.tools = [Tool(type="function", function=each) for each in self.functions]
            self.parallel_tool_calls, call = False, self.function_call
            if isinstance(call, str):
                self.tool_choice = ToolChoice(type=call)
            else:
                self.tool_choice = ToolChoice(type="function", function=call)
        return self

    @property
    def field_names(self) -> FieldNames:
        if not self.functions:
            return {}
        each = {f"tools[{at}].function": f"functions[{at}]" for at in range(len(self.functions))}
        return each | {"tools": "functions", "tool_choice*": "function_call"}

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)

    @property
    def thinking_tokens(self) -> int | None:
        """The most tokens that a thinking model may reason for, or None for no limit."""
        budget = self.thinking_token_budget
        return _THINKING_TOKENS.get(self.reasoning_effort or "") if budget is None else budget

    def template_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the chat template's variables. What the request says overrides the server's `defaults`."""
        options = dict(defaults)
        if self.reasoning_effort in ("low", "medium", "high"):
            options["reasoning_effort"] = self.reasoning_effort
        has_asked = self.reasoning_effort or self.thinking_token_budget
        if self.thinking_tokens == 0 or (has_asked and "enable_thinking" in defaults):
            options["enable_thinking"] = self.thinking_tokens != 0
        return options | self.chat_template_kwargs

    @property
    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice.type == "none" else self.tools


# A chat that was translated from another API's body, in whose shape it is answered.
class TranslatedChat(ChatRequest):
    tools: list[Tool] = Field([], max_length=MAX_AGENT_TOOLS, fail_fast=True)
    cap: NonNegativeInt | None = None

    @property
    def token_cap(self) -> int | None:
        return 1 if self.cap == 0 else self.cap

    @property
    def generates(self) -> bool:
        return self.cap != 0


class EditorRequest(GenerationRequest):
    @model_validator(mode="after")
    def _greedy_unless_asked(self) -> Self:
        """An editor wants the likeliest text, and Inception's client cannot send an infilling temperature."""
        if not self.model_fields_set & {"temperature", "top_p", "preset"} and self.top_k <= 0:
            self.temperature = 0.0
        return self


class TokenizeRequest(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(
        None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True
    )
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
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
