"""Identifies the model and settings that a job's answers depend on, so that a resumed job never mixes them."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from mercury_engines.models.model import Model
from mercury_engines.models.sources.adapter_paths import ADAPTER_CONFIG
from mercury_engines.models.sources.hub import weight_files
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.models.weights.adapters import ADAPTER_WEIGHTS
from mercury_serve.config import Settings
from mercury_serve.config.settings import WHOLE_SERVICE
from mercury_serve.offline.rows import Json
from mercury_serve.text.chat.template import template_source
from mercury_serve.text.model_text import ModelText

# Every setting is part of the identity unless it is listed here, so a new one is safe by default.
_MAY_CHANGE = (WHOLE_SERVICE - {"max_body_bytes"}) | {
    # Names and places.
    "served_model_name", "served_model_aliases", "cache_dir", "plans",
    # How much runs at once, and where.
    "max_sequences", "max_queue", "chunk_size", "threads", "tensor_parallel_size", "max_adapters",
    "gpu_memory_utilization", "cuda_graphs", "self_check", "require_gpu", "stall_seconds",
    "failover_retries", "failover_seconds", "min_replicas", "max_replicas", "scale_down_seconds",
    "startup_seconds", "target_utilization", "quality_budget",
    # These only say when quality may be lowered, and each row names its rung.
    "min_quality", "calibration", "deadline_ms", "ttft_ms", "tpot_ms",
}  # fmt: skip
# What these stand for is recorded instead, so a file may move but may not change.
_RESOLVED = {
    "model", "revision", "merge_adapter", "draft_model", "draft_revision", "adapters", "adapter_dir",
    "chat_template", "kv_cache_tokens", "seed",
}  # fmt: skip
_TEXT_FILES = (
    "token*.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
)
_CONFIG_FILES = ("config.json", "special_tokens_map.json", "added_tokens.json")


def identity_of(settings: Settings, text: ModelText) -> Json:
    """Returns the identity. Defaults are left out, so that a later release's new settings change nothing."""
    source, draft, adapters = text.source, settings.draft_source(), settings.adapter_paths
    tokenizer = hashlib.sha256()
    for path in text_files(source):
        tokenizer.update(path.read_bytes())
    hook = settings.content_filter and settings.content_filter.hook
    resolved = {
        "model": Model(source).fingerprint,
        "weights": _digest(weight_and_config_files(source)),
        "tokenizer": tokenizer.hexdigest()[:16],
        "draft_model": draft and _digest(weight_and_config_files(draft)),
        "adapters": {
            name: _digest([folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS])
            for name in adapters.names()
            if (folder := adapters.find(name))
        }
        or None,
        "chat_template": settings.chat_template and template_digest(settings.chat_template),
        "content_filter hook": hook and _digest(_hook_files(hook)),
        "context length": text.limits.max_model_len,
        "seed setting": settings.seed,  # `seed` alone is the request field.
    }
    plain = settings.model_dump(mode="json", exclude=_MAY_CHANGE | _RESOLVED, exclude_defaults=True)
    return plain | {name: value for name, value in resolved.items() if value is not None}


def differences(one: Json, other: Json) -> list[str]:
    """Returns the names of the changed settings. One that an earlier release lacked counts as unset."""
    return sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name))


def text_files(source: ModelSource) -> list[Path]:
    return sorted(path for pattern in _TEXT_FILES for path in source.folder.glob(pattern))


def weight_and_config_files(source: ModelSource) -> list[Path]:
    """A fingerprint only samples the weights, and leaves out the stop tokens and a denoiser's steps."""
    files = [source.folder / name for name in _CONFIG_FILES]
    files += source.trained_files
    return files if source.dummy else files + weight_files(source.folder)


def _hook_files(hook: str) -> list[Path]:
    place = hook.rpartition(":")[0]
    if place.endswith(".py"):
        return [Path(place)]
    with suppress(ImportError, ValueError):  # Loading the filter reports a missing module.
        if (module := find_spec(place)) and module.origin:
            return [Path(module.origin)]
    return []


def template_digest(given: str) -> str:
    return hashlib.sha256(template_source(given).encode(errors="replace")).hexdigest()[:32]


def _digest(paths: Iterable[Path]) -> str:
    """Hashes those of the files that exist."""

    def of_file(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as pool:
        digests = pool.map(of_file, filter(Path.is_file, paths))
        return hashlib.sha256(b"".join(digests)).hexdigest()[:32]
