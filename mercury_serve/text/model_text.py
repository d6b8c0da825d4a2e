"""What a gateway and a worker both know about a model without loading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mercury_engines.models.methods import choose_method
from mercury_engines.models.source import ModelSource
from mercury_engines.runtime.limits import read_limits
from mercury_engines.state.request import Limits
from mercury_serve.config import Settings
from mercury_serve.text.defaults import require_suitable_cache, sampling_defaults
from mercury_serve.text.tokenizer import Tokenizer

_CONTEXTS_TOKENISED, _FEWEST_TOKENISED = 4, 65_536


@dataclass(frozen=True)
class ModelText:
    source: ModelSource
    tokenizer: Tokenizer
    limits: Limits
    fills_in_place: bool
    """Its masks see what stands to their right, so it can be given a suffix there."""
    sampling_defaults: Mapping[str, float]

    @classmethod
    def load(cls, settings: Settings, weights: bool = True) -> "ModelText":
        source = settings.source(weights=weights)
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
        method = choose_method(settings.method, source)
        require_suitable_cache(settings, method)
        defaults = sampling_defaults(source.folder, settings)
        return cls(source, tokenizer, limits, method == "masked", defaults)

    @property
    def most_tokens(self) -> int:
        """Of any text that is tokenised. One that is only counted, or truncated, need not fit the context."""
        return max(_FEWEST_TOKENISED, _CONTEXTS_TOKENISED * self.limits.max_model_len)
