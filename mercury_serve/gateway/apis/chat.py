"""OpenAI's `/v1/chat/completions`. Its handler is also the base of the APIs that translate to a chat."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from mercury_engines import RequestError
from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.post import Post
from mercury_serve.gateway.core.reply import CallPart, ChoiceDelta, Reply
from mercury_serve.gateway.core.threads import lane_for
from mercury_serve.gateway.generation import logprobs
from mercury_serve.gateway.generation.choice_list import ChoiceListReply
from mercury_serve.gateway.generation.handler import GenerationHandler
from mercury_serve.protocol.access import tenant_of
from mercury_serve.protocol.body import Json, Translated
from mercury_serve.protocol.field_names import FieldNames, naming_fields
from mercury_serve.protocol.messages import num_user_words
from mercury_serve.protocol.replica import ReplicaRequest, ThinkingLimit
from mercury_serve.protocol.requests import ChatRequest, GenerationRequest
from mercury_serve.text.grammar.builder import AnswerConstraint, Markup, constraint_for
from mercury_serve.text.model_text import ModelText
from mercury_serve.text.output_parser import OutputParser
from mercury_serve.text.prompts import Prompt, chat_prompt, fitted

T = TypeVar("T", bound=Translated)


class ChatHandler(GenerationHandler[ChatRequest]):
    body_type: ClassVar[type[Any]] = ChatRequest

    def prompts(self, model: ModelText) -> list[Prompt]:
        return fitted([chat_prompt(self.body, model)], self.body, model, "messages")

    def reply(self, model: ModelFront, prompts: list[Prompt]) -> Reply:
        body, extra = self.body, self.extra_fields(prompts[0])
        return ChatReply(model, prompts, body, extra, body.diffusing, bool(body.functions))

    def extra_fields(self, prompt: Prompt) -> Json:
        fields: Json = {}
        if prompt.dropped_messages:
            fields["truncated_messages"] = prompt.dropped_messages
        if self.body.reasoning_summary:
            fields["reasoning_summary"] = {"content": None, "status": "unavailable"}
        return fields

    def fewest_tokens(self, model: ModelText) -> int:
        may_be_cut = self.body.truncation == "auto" or self.body.truncate_prompt_tokens is not None
        return 0 if may_be_cut else num_user_words(self.body.messages)

    @property
    def grammar_param(self) -> str | None:
        return super().grammar_param or ("tools" if self.body.offered_tools else None)

    def refuse_conflicts(self) -> None:
        super().refuse_conflicts()
        if self.body.diffusing and not self.body.stream:
            message = "diffusing needs stream to be true"
            raise RequestError(message, "diffusing", "diffusing_not_supported")

    def constraint(self, prompt: Prompt, markup: Markup, salt: str) -> AnswerConstraint:
        return constraint_for(self.body.format(), self.body, prompt.thinking, markup, salt)

    def adapted(self, request: ReplicaRequest, prompt: Prompt) -> ReplicaRequest:
        body, form, budget = self.body, prompt.chat_format, None
        if body.thinking_tokens is not None and prompt.thinking != "never":
            budget = ThinkingLimit(body.thinking_tokens, prompt.thinking == "begun")
        opening = form.call.open or form.head.partition("NAME")[0]
        openings = (opening,) if body.stop and body.offered_tools else ()
        return replace(
            request, thinking=budget, call_openings=openings, shows_drafts=body.diffusing
        )

    def parser(self, prompt: Prompt) -> OutputParser:
        allowed = filter(self.body.tool_choice.allows, self.body.offered_tools)
        # With structured output, a tool call can only open the answer. A later tag is part of that output.
        only_first = self.body.format() is not None
        return OutputParser(
            "reasoning" if prompt.thinking == "begun" else "start",
            [tool.function.name for tool in allowed],
            only_first,
            prompt.chat_format,
        )


@dataclass(frozen=True)
class TranslatedHandler(ChatHandler, Generic[T]):
    """A chat that was translated from the `original` body of another API, which must have an `as_chat`."""

    original: T

    @classmethod
    def parse(cls, raw: Any) -> Self:
        original = cls.body_type.parse(raw)
        return cls(original.as_chat(), original)

    @property
    def field_names(self) -> FieldNames:
        return self.original.field_names

    def extra_fields(self, prompt: Prompt) -> Json:
        ignored = self.original.ignored_tools
        return super().extra_fields(prompt) | ({"ignored_tools": ignored} if ignored else {})

    async def num_tokens(self, post: Post, size: int) -> int:
        text = post.catalogue.require(self.body.model, post.key).text
        with naming_fields(self.field_names):
            prompt = await lane_for(size).run(tenant_of(post.key), chat_prompt, self.body, text)
        return prompt.num_tokens


class ChatReply(ChoiceListReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    no_text: ClassVar[Json] = {"delta": {}}

    def __init__(
        self,
        model: ModelFront,
        prompts: list[Prompt],
        body: GenerationRequest,
        extra: Json | None = None,
        diffusing: bool = False,
        has_functions: bool = False,
    ) -> None:
        """If the request used OpenAI's legacy `functions`, its one call must take that form too."""
        super().__init__(model, prompts, body, extra)
        self._diffusing, self._has_functions = diffusing, has_functions
        self._frames: dict[int, tuple[str, list[list[int]]]] = {}

    def whole(self) -> Json:
        if (top := self._prompt_logprobs) is None:
            return super().whole()
        scores = logprobs.of_prompt(self.choices[0].readings, self.choices[0].spellings, top)
        return super().whole() | {"prompt_logprobs": scores}

    def chunks(self, delta: ChoiceDelta) -> list[Json]:
        if delta.choice in self.choices:
            return super().chunks(delta)
        role = self._choice(delta, {"delta": {"role": "assistant", "content": ""}})
        return [self._chunk(role), *super().chunks(delta)]

    def _whole_choice(self, answer: ChoiceDelta) -> Json:
        message = {"role": "assistant", "content": answer.content, "refusal": None}
        calls: Json = {"content": answer.content or None} if answer.calls else {}
        if answer.calls and self._has_functions:
            calls["function_call"] = _call(answer.calls[0])["function"]
        elif answer.calls:
            calls["tool_calls"] = list(map(_call, answer.calls))
        text = {"message": message | _reasoning(answer) | calls}
        return self._choice(answer, text, self._logprobs(answer)) | self._ending(answer)

    def _text_chunks(self, delta: ChoiceDelta) -> list[Json]:
        chunks, payload = [], _reasoning(delta)
        if self._diffusing:
            chunks = self._diffusion_chunk(self.choices[delta.choice])
        elif delta.content:
            payload["content"] = delta.content
        if delta.calls and self._has_functions:
            payload["function_call"] = _call(delta.calls[0])["function"]
        elif delta.calls:
            payload["tool_calls"] = [{"index": part.number, **_call(part)} for part in delta.calls]
        if payload or delta.logprobs:
            choice = self._choice(delta, {"delta": payload}, self._logprobs(delta))
            chunks.append(self._chunk(choice))
        return chunks

    def _diffusion_chunk(self, answer: ChoiceDelta) -> list[Json]:
        """Returns all the content so far plus its draft, if that has changed or the choice has ended."""
        text, settled = answer.content + answer.draft, len(answer.content)
        masks = [[settled + start, settled + end] for start, end in answer.masks]
        if (text, masks) == self._frames.get(answer.choice, ("", [])) and not answer.finish_reason:
            return []
        self._frames[answer.choice] = text, masks
        meta = {
            "diffusion_content": True,
            "diffusion_progress": float(answer.finish_reason is not None),
            "settled": settled,
            "masks": masks,
            "rungs": list(answer.runs),
            "steps": sum(answer.stats.steps_by_quality.values()),
        }
        return [
            self._chunk(self._choice(answer, {"delta": {"content": text}}))
            | {"diffusion_meta": meta}
        ]

    def _logprobs(self, delta: ChoiceDelta) -> Json | None:
        if not self._with_logprobs:
            return None
        return {"content": logprobs.for_chat(delta.logprobs), "refusal": None}

    def _ending(self, delta: ChoiceDelta) -> Json:
        is_function = self._has_functions and delta.finish_reason == "tool_calls"
        return super()._ending(delta) | ({"finish_reason": "function_call"} if is_function else {})


def _reasoning(delta: ChoiceDelta) -> Json:
    """Sends the reasoning under both names, because clients differ in which they read."""
    text = delta.reasoning
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(part: CallPart) -> Json:
    if part.id is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": part.id, "type": "function", "function": function}
