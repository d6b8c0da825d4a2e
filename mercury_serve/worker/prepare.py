"""Checks and builds a model ahead of its replicas, so that faults show early and once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.backends.choose import Choice, choose, require_memory
from mercury_engines.backends.onnx.cache import build
from mercury_engines.denoise.catalogue import choose_method
from mercury_engines.models.config import context_length
from mercury_engines.models.model import Model
from mercury_engines.models.source import locate
from mercury_engines.progress import Progress
from mercury_serve.config import Settings

_GROWING_CANVAS = 128  # Positions, from the start of the open block.


@dataclass(frozen=True)
class Prepared:
    choice: Choice
    method: str
    folder: Path | None
    """The built graphs; None for a back end that needs none."""


def prepare(settings: Settings, progress: Progress, *, serving: bool) -> Prepared:
    """With `serving`, the model must also fit this machine. A build may be for another."""
    choice = choose(settings.backend, settings.precision)
    model = Model(locate(settings.model, settings.revision, load_format=settings.load_format))
    method = choose_method(settings.method, model)
    request_defaults(settings, method)
    if serving:
        context = context_length(model.config, settings.max_model_len, settings.kv_cache_tokens)
        require_memory(model, choice, settings.kv_cache_tokens or context)
    needs_graphs = choice.backend == "onnxruntime"
    return Prepared(
        choice,
        method,
        build(model, choice.precision, settings.cache_dir, progress) if needs_graphs else None,
    )


def request_defaults(settings: Settings, method: str) -> dict[str, Any]:
    """`Sampling` fields that the service sets where a request does not."""
    if method == "masked":
        return {
            "canvas": _GROWING_CANVAS if settings.grow_canvas else None,
            "cache": settings.approximate_cache,
        }
    if settings.approximate_cache:
        raise MercuryError(
            f"approximate_cache is only for method masked; the cache of {method} is exact"
        )
    return {}
