"""What a job's answers depend on, besides its rows."""

import hashlib

from mercury_engines.models.model import Model
from mercury_serve.batch.rows import Json
from mercury_serve.config import Settings

_SHAPE_ANSWERS = {
    "backend", "precision", "method", "load_format", "mask_token_id", "grow_canvas",
    "approximate_cache", "max_model_len", "content_filter", "kv_cache_dtype",
    "generation_config", "sampling_defaults", "max_output_tokens",
}  # fmt: skip
_TEXT_FILES = (
    "token*.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
)


def identity_of(settings: Settings) -> Json:
    """Defaults are left out, so that a setting which a later release adds changes nothing."""
    source = settings.source()
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _TEXT_FILES for path in source.folder.glob(pattern)):
        digest.update(path.read_bytes())
    chosen = settings.model_dump(mode="json", include=_SHAPE_ANSWERS, exclude_defaults=True)
    return chosen | {"model": Model(source).fingerprint, "tokenizer": digest.hexdigest()[:16]}
