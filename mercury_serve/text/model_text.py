"""What a gateway and a worker both know about a model without loading its weights."""

from dataclasses import dataclass, replace

from mercury_engines import RequestError
from mercury_engines.models.source import ModelSource, locate
from mercury_engines.runtime.limits import read_limits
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
        source = locate(settings.model, settings.revision, load_format=settings.load_format)
        limits = read_limits(
            source,
            max_model_len=settings.max_model_len,
            kv_cache_tokens=settings.kv_cache_tokens,
            mask_token_id=settings.mask_token_id,
        )
        control_ids = {
            *limits.stop_token_ids,
            *([] if limits.mask_token_id is None else [limits.mask_token_id]),
        }
        tokenizer = Tokenizer(
            source.folder, control_ids, limits.vocab_size if source.dummy else None
        )
        if tokenizer.eos_token_id is not None and tokenizer.eos_token_id < limits.vocab_size:
            limits = replace(
                limits, stop_token_ids=limits.stop_token_ids | {tokenizer.eos_token_id}
            )
        return cls(source, tokenizer, limits)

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
