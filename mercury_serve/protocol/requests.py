"""The bodies of the completion routes. A field is honoured, harmless or refused, never ignored."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from mercury_engines import RequestError, Sampling
from mercury_engines.sampling import RUNGS, Order, Preset, Quality, Schedule
from mercury_serve.protocol.errors import ApiError

MOST_STOP_STRINGS = 16
LONGEST_STOP_STRING = 256

_SAME_IN_SAMPLING = {
    "temperature", "top_p", "seed", "ignore_eos",
    "denoising_steps", "threshold", "schedule", "order", "refine_steps", "cache",
}  # fmt: skip
_ANY = object()
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**64)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that are not implemented, with the values at which they would change nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw

        def is_neutral(name: str, value: Any) -> bool:
            return any(
                # `logprobs: 0` asks for something that `logprobs: false` does not.
                known is _ANY
                or (known == value and isinstance(known, bool) == isinstance(value, bool))
                for known in cls.neutral.get(name, ())
            )

        return {
            name: value
            for name, value in raw.items()
            if value is not None and not is_neutral(name, value)
        }

    @classmethod
    def parse(cls, raw: Any) -> Self:
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            fault = error.errors(include_input=False, include_url=False)[0]
            path = "".join(
                f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]
            )
            param = path.lstrip(".")[:200] or None
            if fault["type"] == "extra_forbidden":
                raise ApiError(
                    400, f"{param} is not supported", "unsupported_parameter", param
                ) from None
            if fault["type"] == "missing":
                raise ApiError(
                    400, f"{param} is required", "missing_required_parameter", param
                ) from None
            reason = (
                "Input should be a JSON object" if fault["type"] == "model_type" else fault["msg"]
            )
            raise ApiError(
                400, f"{param or 'the body'}: {reason}", "invalid_value", param
            ) from None


def _invalid(reason: str) -> PydanticCustomError:
    return PydanticCustomError("invalid_value", "{reason}", {"reason": reason})


class StreamOptions(_Body):
    neutral = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Message(_Body):
    neutral = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text":
                raise _invalid(
                    f"parts of type {kind!r:.40} are not supported; this model reads only text"
                )
            if not isinstance(part.get("text"), str):
                raise _invalid("a text part needs a string named text")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        fields = self.model_dump(exclude_none=True)
        return fields | {"role": "system"} if self.role == "developer" else fields


class GenerationRequest(_Body):
    neutral = {
        "n": (1,),
        "best_of": (1,),
        "presence_penalty": (0,),
        "frequency_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "min_tokens": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "echo": (False,),
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "skip_special_tokens": (True,),
        "diffusing": (False,),
        "parallel_tool_calls": (_ANY,),
        "user": (_ANY,),
        "metadata": (_ANY,),
        "safety_identifier": (_ANY,),
        "service_tier": (_ANY,),
        "prompt_cache_key": (_ANY,),
    }

    model: str
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: Int64 | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP_STRING)]] = Field(
        [], max_length=MOST_STOP_STRINGS
    )
    ignore_eos: bool = False
    priority: Int64 = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    quality: Quality | None = None
    reasoning_effort: Quality | None = None
    min_quality: Quality | None = None
    deadline_ms: float | None = Field(None, gt=0)
    preset: Preset | None = None
    denoising_steps: int | None = Field(None, ge=1, le=1024)
    threshold: float | None = Field(None, ge=0, le=1)
    schedule: Schedule | None = None
    order: Order | None = None
    refine_steps: int | None = Field(None, ge=0, le=1024)
    cache: Literal["prefix", "dual"] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def floor(self) -> str:
        return self.min_quality or max("low", self.sampling().quality or "high", key=RUNGS.index)

    def deadline_seconds(self, header: str | None, default_ms: float | None) -> float | None:
        """From the body, else the header `x-deadline-ms`, else the model's default."""
        try:
            in_header = None if header is None else float(header)
        except ValueError:
            in_header = math.nan
        if in_header is not None and not 0 < in_header < math.inf:
            raise RequestError("x-deadline-ms must be a finite number above 0", "x-deadline-ms")
        milliseconds = self.deadline_ms or in_header or default_ms
        return None if milliseconds is None else max(milliseconds, 1e-3) / 1000

    def sampling(self) -> Sampling:
        quality = self.quality or self.reasoning_effort or "high"
        if self.reasoning_effort not in (None, quality):
            raise RequestError(
                "reasoning_effort is another name for quality, and the two differ",
                "reasoning_effort",
            )
        if self.min_quality and RUNGS.index(self.min_quality) < RUNGS.index(quality):
            raise RequestError(f"min_quality is above quality, which is {quality}", "min_quality")
        if self.refine_steps and self.denoising_steps and self.refine_steps >= self.denoising_steps:
            raise RequestError(
                "refine_steps must be below denoising_steps, which counts them", "refine_steps"
            )
        settings = self.model_dump(include=_SAME_IN_SAMPLING, exclude_none=True)
        settings.update(
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            top_k=max(0, self.top_k),
            quality=quality,
        )
        return (
            Sampling.from_preset(self.preset, **settings) if self.preset else Sampling(**settings)
        )


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, fail_fast=True)


class CompletionRequest(GenerationRequest):
    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (
            isinstance(prompt, list) and all(type(t) is int for t in prompt)
        ):
            return prompt
        raise _invalid(
            "give one string or one list of token ids; several prompts in a request are not supported"
        )
