"""Checks and builds a model ahead of its replicas, so that faults show early and once."""

from dataclasses import dataclass
from pathlib import Path

from mercury_engines.backends.choose import Choice, choose
from mercury_engines.backends.onnx.cache import build
from mercury_engines.engine import choose_method
from mercury_engines.models.model import Model
from mercury_engines.models.source import locate
from mercury_engines.progress import Progress
from mercury_serve.config import Settings


@dataclass(frozen=True)
class Prepared:
    choice: Choice
    method: str
    folder: Path | None
    """The built graphs; None for a back end that needs none."""


def prepare(settings: Settings, progress: Progress) -> Prepared:
    choice = choose(settings.backend, settings.precision)
    model = Model(locate(settings.model, settings.revision))
    method = choose_method(settings.method, model)
    needs_graphs = choice.backend == "onnxruntime"
    return Prepared(
        choice,
        method,
        build(model, choice.precision, settings.cache_dir, progress) if needs_graphs else None,
    )
