"""What a gateway and a replica both know about a model without loading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mercury_engines import MercuryError, RequestError
from mercury_engines.models.methods import choose_method
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.state.limits import read_limits
from mercury_engines.state.request import Limits
from mercury_serve.config import Settings
from mercury_serve.protocol.messages import Message
from mercury_serve.text.defaults import require_suitable_cache, sampling_defaults
from mercury_serve.text.tokenizer import Tokenizer

_CONTEXTS_TOKENISED, _MIN_TOKENISED = 4, 65_536


@dataclass(frozen=True)
class ModelText:
    """A model's tokenizer, limits and sampling defaults."""

    source: ModelSource
    tokenizer: Tokenizer
    limits: Limits
    method: str
    sampling_defaults: Mapping[str, float]
    template_defaults: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, settings: Settings, weights: bool = True) -> "ModelText":
        source = settings.source(weights=weights)
        limits = read_limits(
            source,
            max_model_len=settings.max_model_len,
            kv_cache_tokens=settings.kv_cache_tokens,
            mask_token_id=settings.mask_token_id,
        )
        control_ids = set(limits.stop_token_ids)
        if limits.mask_token_id is not None:
            control_ids.add(limits.mask_token_id)
        stand_in_size = limits.vocab_size if source.dummy else None
        tokenizer = Tokenizer(source.folder, control_ids, stand_in_size, settings.chat_template)
        if (eos := tokenizer.eos_token_id) is not None and eos < limits.vocab_size:
            limits = replace(limits, stop_token_ids=limits.stop_token_ids | {eos})
        method = choose_method(settings.method, source)
        require_suitable_cache(settings, method)
        defaults = sampling_defaults(source.folder, settings)
        _require_usable(settings.default_chat_template_kwargs, tokenizer)
        return cls(
            source, tokenizer, limits, method, defaults, settings.default_chat_template_kwargs
        )

    @property
    def fills_in_place(self) -> bool:
        """The model attends to the tokens after its masks, so a suffix can be placed there."""
        return self.method == "masked"

    @property
    def is_causal(self) -> bool:
        """Whether it can give each token of a prompt its probability."""
        return self.method in ("verify", "autoregressive") or bool(self.source.block_conversion)

    @property
    def max_text_tokens(self) -> int:
        """The limit for any text that is tokenised. Text to be counted or truncated may exceed the context."""
        return max(_MIN_TOKENISED, _CONTEXTS_TOKENISED * self.limits.max_model_len)


def _require_usable(template_defaults: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    try:
        if template_defaults:
            tokenizer.encode_chat([Message(role="user", content="?")], options=template_defaults)
    except RequestError as error:
        raise MercuryError(f"setting default_chat_template_kwargs: {error}") from None
