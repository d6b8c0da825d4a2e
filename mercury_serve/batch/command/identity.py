"""Identifies the model and settings that a job's answers depend on, so that a resumed job never mixes them."""

import hashlib

from mercury_engines.models.model import Model
from mercury_serve.batch.rows import Json
from mercury_serve.config import Settings

_AFFECTS_ANSWERS = {
    "backend", "precision", "method", "load_format", "mask_token_id", "grow_canvas",
    "approximate_cache", "max_model_len", "content_filter", "kv_cache_dtype",
    "generation_config", "sampling_defaults", "max_output_tokens", "chat_template", "token_editing",
}  # fmt: skip
_TEXT_FILES = (
    "token*.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
)


def identity_of(settings: Settings) -> Json:
    """Returns the identity. Defaults are left out, so that a later release's new settings change nothing."""
    source = settings.source()
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _TEXT_FILES for path in source.folder.glob(pattern)):
        digest.update(path.read_bytes())
    chosen = settings.model_dump(mode="json", include=_AFFECTS_ANSWERS, exclude_defaults=True)
    return chosen | {"model": Model(source).fingerprint, "tokenizer": digest.hexdigest()[:16]}
