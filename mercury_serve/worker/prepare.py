"""Checks and builds a model ahead of its replicas, so that faults show early and once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.backends.choose import candidates, recipe_for
from mercury_engines.backends.cuda import devices
from mercury_engines.backends.onnx import cache
from mercury_engines.backends.opening import make_ready
from mercury_engines.backends.setup import Choice, Setup
from mercury_engines.backends.tensorrt import plans
from mercury_engines.models.config import context_length
from mercury_engines.models.methods import choose_method
from mercury_engines.models.model import Model
from mercury_engines.models.source import locate
from mercury_engines.progress import Progress
from mercury_serve.config import Settings
from mercury_serve.worker.profile import read_calibration

_GROWING_CANVAS = 128  # Positions, from the start of the open block.


@dataclass(frozen=True)
class Prepared:
    choice: Choice
    method: str
    folder: Path | None = None
    """The built graphs; None for a back end that needs none."""
    target: str | None = None
    calibrated: bool = False


def setup_for(settings: Settings, model: Model | None) -> Setup:
    if model is None:
        return Setup(**settings.backend_options())
    method = choose_method(settings.method, model.source)
    request_defaults(settings, method)
    context = context_length(model.config, settings.max_model_len, settings.kv_cache_tokens)
    return Setup(method=method, context=context, **settings.backend_options())


def prepare_to_serve(settings: Settings, progress: Progress) -> Prepared:
    """Plans are left to the replicas: compiling here would hold a part of the first GPU for good."""
    model, setup = _read(settings)
    choice = candidates(setup, model)[0]
    stored = read_calibration(settings, model.fingerprint, setup.method)
    make_ready(model, choice, setup, progress)
    if settings.plans:
        plans.adopt(settings.plans.expanduser(), recipe_for(setup, model, choice.gpus[0]))
    return Prepared(choice, setup.method, calibrated=stored is not None)


def build_ahead(
    settings: Settings, progress: Progress, target: str | None, output: Path | None
) -> Prepared:
    """The build may be for another machine, so it need not fit this one."""
    model, setup = _read(settings)
    for_tensorrt = target is not None or output is not None
    if for_tensorrt and setup.backend not in ("auto", "tensorrt"):
        raise MercuryError(f"--target and --output are for back end tensorrt, not {setup.backend}")
    if not for_tensorrt and (choice := candidates(setup, model)[0]).backend != "tensorrt":
        if choice.backend == "torch":
            return Prepared(choice, setup.method)
        return Prepared(
            choice, setup.method, cache.build(model, choice.precision, setup.cache_dir, progress)
        )
    recipe = recipe_for(setup, model, next(iter(devices.visible_gpus()), None), target)
    folder = (output or setup.plans or recipe.cache_folder(setup.cache_dir)).expanduser()
    choice = Choice("tensorrt", recipe.precision, "it was asked for")
    return Prepared(
        choice, setup.method, plans.build(folder, recipe, progress), recipe.library.target
    )


def _read(settings: Settings) -> tuple[Model, Setup]:
    model = Model(locate(settings.model, settings.revision, load_format=settings.load_format))
    return model, setup_for(settings, model)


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
