"""What each back end implements so that it can be chosen, built and opened."""

from abc import ABC, abstractmethod
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from mercury_engines.backends.base import Backend
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.registry import BACKENDS
from mercury_engines.devices import AMPERE, FIRST_WITH_FP8, Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress


class OpenedBackend(NamedTuple):
    """A loaded back end, and the choice that it was loaded for."""

    backend: Backend
    choice: BackendChoice
    max_span: int | None = None
    """The most tokens of one sequence that a forward pass can take, if there is a limit."""


class BackendLoader(ABC):
    """Chooses, builds and opens one back end. The defaults suit a CPU back end that needs no build."""

    def __init__(self, name: str) -> None:
        self.name = name

    def unsupported_reason(self, model: Model | None, options: EngineOptions) -> str | None:
        """Returns the reason why the back end cannot run this model with these options, or None if it can."""
        return None

    def choices(
        self, model: Model | None, options: EngineOptions, gpus: tuple[Gpu, ...], reason: str
    ) -> list[BackendChoice]:
        """Returns the ways in which the back end can run the model, best first."""
        precision = precision_for(self.name, options.precision, model=model)
        return [BackendChoice(self.name, precision, reason)]

    def kernels(self, choice: BackendChoice, options: EngineOptions) -> str | None:
        """Returns the name of the kernels that `mercury doctor` reports."""
        return choice.kernels

    def is_built(self, model: Model | None, choice: BackendChoice, options: EngineOptions) -> bool:
        """Raises if a build is needed but cannot be written, or if one that the user supplied does not fit."""
        return model is not None

    def build(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> Path | None:
        """Brings the model's build up to date and returns its folder, if the back end has builds."""
        return None

    def build_for_other_machines(self, options: EngineOptions) -> None:
        """Adds to the build cache what only another kind of CPU would need."""
        return

    @abstractmethod
    def open(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> OpenedBackend: ...


def loader_of(backend: str) -> BackendLoader:
    module, name = BACKENDS[backend].loader.split(":")
    loader: BackendLoader = getattr(import_module(module, __package__), name)(backend)
    return loader


def precision_for(
    backend: str, requested: str, gpus: tuple[Gpu, ...] = (), model: Model | None = None
) -> str:
    if imported := model and model.source.imported:
        if requested in ("auto", imported.precision):
            return imported.precision
        if requested not in ("fp32", "bf16"):
            raise MercuryError(
                f"this model's weights are already {imported.precision}, and {requested} would round "
                "them again; leave out precision, or use the unquantised model"
            )
    offered, stored = BACKENDS[backend].precisions, model.source.quantised if model else None
    if stored and requested not in ("auto", stored.precision):
        raise MercuryError(
            f"this model's weights are already {stored.precision}; for {requested}, use {stored.original.model}"
        )
    if requested == "auto" and not stored:
        return offered[0] if not gpus else "bf16" if gpus[0].capability >= AMPERE else "fp32"
    if has_fp8(model, requested) and "fp8" not in offered:
        raise MercuryError(
            f"{backend} cannot run precision 'fp8', which needs a GPU of sm{FIRST_WITH_FP8} or later; "
            "use int8 or int4, or back end torch to try its accuracy slowly"
        )
    if not stored and requested not in offered:
        raise MercuryError(
            f"{backend} cannot run precision {requested!r}; use {' or '.join(offered)}"
        )
    return stored.precision if stored else requested


def onnx_obstacle(model: Model | None, options: EngineOptions) -> str | None:
    """Returns what keeps a model from being exported to ONNX, if anything does."""
    if model and model.dflash_checkpoint:
        return "it does not run a DFlash or DSpark drafter"
    if model and model.source.imported and options.precision not in ("fp32", "bf16"):
        return f"it does not hold weights that {model.source.imported.method} quantised"
    return None


def has_fp8(model: Model | None, precision: str) -> bool:
    stored = model and model.source.quantised
    return "fp8" in (stored.kinds if stored else [precision])
