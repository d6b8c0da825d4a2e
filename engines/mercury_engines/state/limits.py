"""Reads a model's `Limits` without loading its weights, so that gateways and replicas get the same ones."""

from collections.abc import Iterable

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import context_length
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.models.tokens import has_mask, read_mask_token_id, read_stop_token_ids
from mercury_engines.state.request import Limits


def read_limits(
    source: ModelSource,
    *,
    max_model_len: int | None = None,
    kv_cache_tokens: int | None = None,
    mask_token_id: int | None = None,
    stop_token_ids: Iterable[int] | None = None,
) -> Limits:
    config = source.read_config()
    if mask_token_id is None and has_mask(config):
        mask_token_id = read_mask_token_id(source.folder, config)
        if mask_token_id is None:
            message = f"no file in {source.folder} names the mask token; set mask_token_id"
            raise MercuryError(message)
    if mask_token_id is not None and not has_mask(config):
        message = f"mask_token_id does not apply to {config.architecture}, which has no mask token"
        raise MercuryError(message)
    if mask_token_id is not None and not 0 <= mask_token_id < config.vocab_size:
        message = f"mask_token_id must be from 0 to {config.vocab_size - 1}, not {mask_token_id}"
        raise MercuryError(message)
    stops = read_stop_token_ids(source.folder, config) if stop_token_ids is None else stop_token_ids
    return Limits(
        config.vocab_size,
        context_length(config, max_model_len, kv_cache_tokens),
        frozenset(token for token in stops if 0 <= token < config.vocab_size),
        mask_token_id,
    )
