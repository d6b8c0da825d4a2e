"""What a gateway and a worker both know about a model without loading its weights."""

from dataclasses import dataclass

from mercury_engines import RequestError
from mercury_engines.models.config import context_length, read_config, read_stop_token_ids
from mercury_engines.models.source import ModelSource, locate
from mercury_engines.runtime.request import Limits
from mercury_serve.config import Settings
from mercury_serve.protocol.requests import ChatRequest, CompletionRequest
from mercury_serve.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelText:
    source: ModelSource
    tokenizer: Tokenizer
    limits: Limits

    @classmethod
    def load(cls, settings: Settings) -> "ModelText":
        source = locate(settings.model, settings.revision)
        config = read_config(source.folder)
        tokenizer = Tokenizer(source.folder)
        stops = read_stop_token_ids(source.folder)
        if tokenizer.eos_token_id is not None:
            stops |= {tokenizer.eos_token_id}
        context = context_length(
            config.max_positions, settings.max_model_len, settings.kv_cache_tokens
        )
        return cls(source, tokenizer, Limits(config.vocab_size, context, stops))

    def prompt_ids(self, request: ChatRequest | CompletionRequest) -> list[int]:
        """The request's prompt, refused if it and the answer cannot fit the context."""
        if isinstance(request, ChatRequest):
            param = "messages"
            self._refuse_hopeless(
                sum(len(m.content) + len(m.name or "") for m in request.messages), param
            )
            ids = self.tokenizer.encode_chat(request.messages)
        else:
            param = "prompt"
            self._refuse_hopeless(len(request.prompt), param)
            ids = (
                self.tokenizer.encode_text(request.prompt)
                if isinstance(request.prompt, str)
                else request.prompt
            )
        self.limits.check(ids, request.sampling().max_new_tokens, param)
        return ids

    def _refuse_hopeless(self, characters: int, param: str) -> None:
        """Spares tokenising megabytes that could never fit."""
        if characters > self.limits.max_model_len * self.tokenizer.longest_token:
            raise RequestError(
                f"this model's context holds {self.limits.max_model_len} tokens, but the prompt is far longer",
                param,
                "context_length_exceeded",
            )
