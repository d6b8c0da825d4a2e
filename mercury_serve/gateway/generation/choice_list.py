"""What chats and completions share: a reply with a list of `choices`, whole or in chunks."""

from abc import abstractmethod
from typing import ClassVar

from mercury_serve.gateway.core.models import ModelFront
from mercury_serve.gateway.core.reply import ChoiceDelta, Reply
from mercury_serve.protocol.body import Json
from mercury_serve.protocol.requests import GenerationRequest
from mercury_serve.text.prompts import Prompt


class ChoiceListReply(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    no_text: ClassVar[Json]
    """What a choice has in its last chunk, in place of text."""

    def __init__(
        self,
        model: ModelFront,
        prompts: list[Prompt],
        body: GenerationRequest,
        extra: Json | None = None,
    ) -> None:
        super().__init__(model, [prompt.num_tokens for prompt in prompts], body.n, extra)
        self._options, self._prompt_logprobs = body.stream_options, body.prompt_logprobs
        self._with_logprobs = body.num_logprobs is not None

    @abstractmethod
    def _whole_choice(self, answer: ChoiceDelta) -> Json: ...

    @abstractmethod
    def _text_chunks(self, delta: ChoiceDelta) -> list[Json]: ...

    def whole(self) -> Json:
        answers = [self.choices[index] for index in sorted(self.choices)]
        totals = {"usage": self.usage().as_chat(), "denoising": self._denoising(answers)}
        return self._envelope(self.whole_object, list(map(self._whole_choice, answers))) | totals

    def chunks(self, delta: ChoiceDelta) -> list[Json]:
        self.add(delta)
        chunks = self._text_chunks(delta)
        if delta.finish_reason:
            last = self._chunk(self._choice(delta, self.no_text) | self._ending(delta))
            chunks.append(last | {"denoising": self._denoising([self.choices[delta.choice]])})
            if self._options.include_usage and self.is_finished:
                usage = self.usage().as_chat()
                chunks.append(self._envelope(self.chunk_object, []) | {"usage": usage})
        return chunks

    def _choice(self, delta: ChoiceDelta, text: Json, logprobs: Json | None = None) -> Json:
        return {"index": delta.choice, **text, "logprobs": logprobs, "finish_reason": None}

    def _ending(self, delta: ChoiceDelta) -> Json:
        checks = {"code_checks": delta.code._asdict()} if delta.code else {}
        return {"finish_reason": delta.finish_reason, **checks, **delta.fault()}

    def _chunk(self, choice: Json) -> Json:
        chunk, options = self._envelope(self.chunk_object, [choice]), self._options
        if options.include_usage:
            chunk["usage"] = self.usage().as_chat() if options.continuous_usage_stats else None
        return chunk

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return {**head, "choices": choices, **self.extra_fields}
