"""Checks and builds a model ahead of its replicas, so that faults show early and once."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mercury_engines import MercuryError
from mercury_engines.backends import builds
from mercury_engines.backends.choose import candidates, recipe_for
from mercury_engines.backends.cuda import devices
from mercury_engines.backends.native.library import compile_all
from mercury_engines.backends.opening import make_ready
from mercury_engines.backends.setup import Choice, Setup
from mercury_engines.backends.tensorrt import plans
from mercury_engines.models.config import context_length
from mercury_engines.models.methods import choose_method
from mercury_engines.models.model import Model
from mercury_engines.models.source import ModelSource
from mercury_engines.progress import Progress
from mercury_engines.runtime.adapters import AdapterShelf
from mercury_serve.config import Settings
from mercury_serve.text.defaults import require_suitable_cache
from mercury_serve.worker.calibrated import calibrated, calibrated_folder
from mercury_serve.worker.profile import read_calibration


@dataclass(frozen=True)
class Prepared:
    choice: Choice
    method: str
    folder: Path | None = None
    """The built graphs; None for a back end that needs none."""
    target: str | None = None
    calibrated: bool = False


def setup_for(settings: Settings, model: Model | None) -> Setup:
    options: dict[str, Any] = settings.backend_options() | {
        "has_adapters": bool(settings.adapter_places)
    }
    if model is None:
        return Setup(**options)
    method = choose_method(settings.method, model.source)
    require_suitable_cache(settings, method)
    context = context_length(model.config, settings.max_model_len, settings.kv_cache_tokens)
    return Setup(method=method, context=context, **options)


def model_for(settings: Settings, source: ModelSource, progress: Progress) -> Model:
    """Calibrated, if its precision needs that. What this machine cannot run is refused before."""
    model = Model(source)
    if calibrated_folder(settings, model):
        candidates(setup_for(settings, model), model)
    return calibrated(settings, model, progress)


def prepare_to_serve(settings: Settings, progress: Progress) -> Prepared:
    """Plans are left to the replicas: compiling here would hold a part of the first GPU for good."""
    model = model_for(settings, settings.source(), progress)
    setup = setup_for(settings, model)
    AdapterShelf(model, settings.adapter_places, settings.max_adapters)
    stored = read_calibration(settings, model.fingerprint, setup.method)
    choice = make_ready(model, setup, progress)
    if settings.plans:
        plans.adopt(settings.plans.expanduser(), recipe_for(setup, model, choice.gpus[0]))
    return Prepared(choice, setup.method, calibrated=stored is not None)


def build_ahead(
    settings: Settings, progress: Progress, target: str | None, output: Path | None
) -> Prepared:
    """The build may be for another machine, so it need not fit this one."""
    model = Model(settings.source())
    setup = setup_for(settings, model)
    for_tensorrt = target is not None or output is not None
    if for_tensorrt and setup.backend not in ("auto", "tensorrt"):
        raise MercuryError(f"--target and --output are for back end tensorrt, not {setup.backend}")
    if not for_tensorrt and (choice := candidates(setup, model)[0]).backend != "tensorrt":
        model = calibrated(settings, model, progress)
        if choice.backend == "torch":
            return Prepared(choice, setup.method)
        if choice.backend == "native":
            compile_all(setup.cache_dir)
        built = builds.build(model, choice, setup.cache_dir, progress, setup.variant)
        return Prepared(choice, setup.method, built)
    recipe = recipe_for(setup, model, next(iter(devices.visible_gpus()), None), target)
    recipe = replace(recipe, model=calibrated(settings, model, progress))
    folder = (output or setup.plans or recipe.cache_folder(setup.cache_dir)).expanduser()
    choice = Choice("tensorrt", recipe.precision, "it was asked for")
    return Prepared(
        choice, setup.method, plans.build(folder, recipe, progress), recipe.library.target
    )
