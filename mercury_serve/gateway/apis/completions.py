"""OpenAI's `/v1/completions`, and `/v1/fim/completions`, which is the same with an editor's defaults."""

from collections import Counter
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from mercury_engines import RequestError
from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.reply import ChoiceDelta, Reply
from mercury_serve.gateway.generation import logprobs
from mercury_serve.gateway.generation.choice_list import ChoiceListReply
from mercury_serve.gateway.generation.handler import GenerationHandler
from mercury_serve.protocol.body import Json, invalid
from mercury_serve.protocol.requests import (
    MAX_CHOICES,
    EditorRequest,
    GenerationRequest,
    TopLogprobs,
)
from mercury_serve.text.infill import FimTokens, suffix_stop_string
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.prompts import Prompt, fitted

_MAX_HEALING_PREFIX = 64
_USUAL_GAP = 64  # Masks between a prompt and its suffix, for a request that has no limit.


class CompletionRequest(GenerationRequest):
    prompts: list[str | list[int]] = Field(alias="prompt", max_length=MAX_CHOICES)
    max_tokens: NonNegativeInt | None = None
    suffix: str = ""
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: TopLogprobs | None = None

    @field_validator(
        "prompts",
        mode="before",
        json_schema_input_type=str | list[int] | list[str] | list[list[int]],
    )
    @classmethod
    def _prompts_as_list(cls, prompt: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            are_ids = isinstance(value, list) and all(type(token) is int for token in value)
            return are_ids or isinstance(value, str)

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise invalid("give a string, a list of token ids, or a list of either")

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def num_prompt_logprobs(self) -> int | None:
        asked = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in asked if count is not None), default=None)

    @property
    def token_limit(self) -> int | None:
        return 1 if self.max_tokens == 0 else super().token_limit

    @model_validator(mode="after")
    def _check_empty_answer(self) -> Self:
        if self.max_tokens == 0 and self.num_prompt_logprobs is None:
            raise invalid(
                "max_tokens may be 0 only with prompt_logprobs, or with echo and logprobs"
            )
        return self


# Fill in the middle: the answer goes between `prompt` and `suffix`.
class FimRequest(CompletionRequest, EditorRequest):
    pass


class CompletionHandler(GenerationHandler[CompletionRequest]):
    body_type = CompletionRequest
    needs_template = False

    def prompts(self, model: ModelText) -> list[Prompt]:
        prompts = [_prompt(self.body, model, each, self.writes_code) for each in self.body.prompts]
        return fitted(prompts, self.body, model, "prompt")

    def reply(self, model: ModelFront, prompts: list[Prompt]) -> Reply:
        return CompletionReply(model, prompts, self.body)

    def fewest_tokens(self, model: ModelText) -> int:
        """Counts words, since no token spans two."""
        if self.body.truncate_prompt_tokens is not None:
            return 0
        return sum(len(p.split() if isinstance(p, str) else p) for p in self.body.prompts)

    @property
    def writes_code(self) -> bool:
        return super().writes_code or bool(self.body.suffix)

    def refuse_conflicts(self) -> None:
        super().refuse_conflicts()
        if len(self.body.prompts) * self.body.n > MAX_CHOICES:
            raise RequestError(f"n times the number of prompts may be {MAX_CHOICES} at most", "n")

    def around(self, prompt: Prompt) -> tuple[str, str]:
        text = prompt.before if prompt.kept is None else prompt.kept
        return text if text and self.body.echo else "", ""


class FimHandler(CompletionHandler):
    body_type = FimRequest
    writes_code = True


class CompletionReply(ChoiceListReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    no_text: ClassVar[Json] = {"text": ""}

    def __init__(self, model: ModelFront, prompts: list[Prompt], body: CompletionRequest) -> None:
        super().__init__(model, prompts, body)
        self._echoed_logprobs = body.logprobs if body.echo else None
        """If set, the prompt's tokens come first among the logprobs, with this many alternatives."""
        self._offsets = Counter[int]()

    def add(self, delta: ChoiceDelta) -> None:
        if delta.readings and self._echoed_logprobs is not None:
            scores = logprobs.echoed(delta.readings, delta.spellings, self._echoed_logprobs)
            delta.logprobs = logprobs.aligned(scores, delta.content)
        super().add(delta)

    def _whole_choice(self, answer: ChoiceDelta) -> Json:
        choice = self._text_choice(answer, 0) | self._ending(answer)
        if (top := self._prompt_logprobs) is not None:
            choice["prompt_logprobs"] = logprobs.of_prompt(answer.readings, answer.spellings, top)
        return choice

    def _text_chunks(self, delta: ChoiceDelta) -> list[Json]:
        if not (delta.content or delta.logprobs):
            return []
        choice = self._text_choice(delta, self._offsets[delta.choice])
        self._offsets[delta.choice] += sum(logprobs.num_characters(p.token) for p in delta.logprobs)
        return [self._chunk(choice)]

    def _text_choice(self, delta: ChoiceDelta, offset: int) -> Json:
        scores = logprobs.for_completion(delta.logprobs, offset) if self._with_logprobs else None
        return self._choice(delta, {"text": delta.content}, scores)


def _prompt(
    request: CompletionRequest, model: ModelText, given: str | list[int], is_code: bool
) -> Prompt:
    tokenizer, suffix = model.tokenizer, request.suffix
    if isinstance(given, list):
        model.limits.check_ids(given, "prompt")
        if len(given) > model.max_text_tokens:
            model.limits.check(given, None)
    text = given if isinstance(given, str) else tokenizer.decode(given)
    tokenizer.require_within(text + suffix, model.max_text_tokens, "prompt")

    fim = FimTokens.among(tokenizer.added_ids) if suffix and not model.fills_in_place else None
    heals = is_code and isinstance(given, str) and text.strip() and not (fim or request.format())
    healing_prefix = text[len(text.rstrip(" \t\r\n")) :][-_MAX_HEALING_PREFIX:] if heals else ""

    def encode(lead: str = "", special: bool = request.add_special_tokens) -> list[int]:
        if isinstance(given, str):
            return tokenizer.encode_text(lead + given.removesuffix(healing_prefix), special)
        return tokenizer.encode_text(lead, False) + given

    prompt = Prompt([], [text, suffix], before=text, after=suffix, healing_prefix=healing_prefix)
    if not suffix:
        return replace(prompt, ids=encode())
    following = tokenizer.encode_text(suffix, False)
    stop = tuple(filter(None, [suffix_stop_string(suffix)]))
    if fim:
        ids = [fim.prefix, *encode(special=False), fim.suffix, *following, fim.middle]
        return replace(prompt, ids=ids, stop_token_ids=fim.ends)
    if model.fills_in_place:
        ids = encode() or tokenizer.encode_text("\n")
        gap = max(1, min(_USUAL_GAP, model.limits.max_model_len - len(ids) - len(following)))
        return replace(prompt, ids=ids, suffix_ids=tuple(following), max_tokens=gap, stop=stop)
    return replace(prompt, ids=encode(f"{suffix.strip()}\n\n"), stop=stop)
