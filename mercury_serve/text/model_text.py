"""What a gateway and a worker both know about a model without loading its weights."""

from dataclasses import dataclass, replace

from mercury_engines.models.methods import choose_method
from mercury_engines.models.source import ModelSource
from mercury_engines.runtime.limits import read_limits
from mercury_engines.runtime.request import Limits
from mercury_serve.config import Settings
from mercury_serve.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelText:
    source: ModelSource
    tokenizer: Tokenizer
    limits: Limits
    fills_in_place: bool
    """Its masks see what stands to their right, so it can be given a suffix there."""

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
        return cls(source, tokenizer, limits, choose_method(settings.method, source) == "masked")
