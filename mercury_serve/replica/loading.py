"""From settings to a running engine, and the checks and builds that can be done ahead of it."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from mercury_engines import Engine, MercuryError
from mercury_engines.backends import builds
from mercury_engines.backends.builds import cache_root, require_writable_cache
from mercury_engines.backends.cuda import devices
from mercury_engines.backends.loading import make_ready
from mercury_engines.backends.native.library import compile_all
from mercury_engines.backends.selection import candidates, needs_calibration, plan_spec_for
from mercury_engines.backends.tensorrt import plans
from mercury_engines.checksums import is_intact, note_rebuild, write_checksums
from mercury_engines.machine import usable_cores
from mercury_engines.models.config import context_length
from mercury_engines.models.methods import choose_method
from mercury_engines.models.model import Model
from mercury_engines.models.source import QUANTISATION_VERSION, ModelSource, locate
from mercury_engines.options import BackendChoice, EngineOptions
from mercury_engines.progress import Progress, silent
from mercury_engines.runtime.adapter_cache import AdapterCache
from mercury_serve.config import Settings
from mercury_serve.replica.async_engine import AsyncEngine
from mercury_serve.replica.profile import profile_of, read_calibration
from mercury_serve.text.datasets import USUAL_PROMPTS, calibration_prompts
from mercury_serve.text.defaults import require_suitable_cache
from mercury_serve.text.model_text import ModelText

_CHECKSUMS = "checksums.json"
_FOR_CALIBRATION = {"method", "mask_token_id", "threads", "cache_dir", "gpu_memory_utilization"}


def calibrated_folder(settings: Settings, model: Model) -> Path | None:
    """None if the model can be loaded as it is."""
    if not needs_calibration(model.source, settings.precision):
        return None
    name = f"{model.fingerprint}-{settings.precision}-v{QUANTISATION_VERSION}"
    return cache_root(settings.cache_dir) / "quantised" / name


def calibrated(settings: Settings, model: Model, progress: Progress) -> Model:
    folder = calibrated_folder(settings, model)
    if folder is None:
        return model
    if not _is_usable(folder):
        from mercury_engines.optimize.job import QuantTarget, optimize

        text, goal = ModelText.load(settings), QuantTarget(precision=settings.precision)
        prompts = calibration_prompts(None, text, USUAL_PROMPTS, goal.answer_tokens)
        require_writable_cache(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_usable(folder):
                note_rebuild(folder)
                shutil.rmtree(folder, ignore_errors=True)
                options = engine_options(settings, text)
                optimize(model, prompts, folder, goal, options=options, progress=progress)
                write_checksums(folder / _CHECKSUMS, list(folder.iterdir()))
    return Model(locate(folder))


def _is_usable(folder: Path) -> bool:
    """One with no checksums is kept, since it is a stored format and takes minutes to make."""
    return is_intact(folder / _CHECKSUMS) if (folder / _CHECKSUMS).exists() else folder.exists()


def engine_options(settings: Settings, text: ModelText) -> dict[str, object]:
    """For the engines that a calibration loads."""
    stops = {"stop_token_ids": text.limits.stop_token_ids}
    return settings.model_dump(include=_FOR_CALIBRATION) | stops


@dataclass(frozen=True)
class Prepared:
    choice: BackendChoice
    method: str
    folder: Path | None = None
    """The built graphs; None for a back end that needs none."""
    target: str | None = None
    calibrated: bool = False


def options_for(settings: Settings, model: Model | None) -> EngineOptions:
    options: dict[str, Any] = settings.backend_options() | {
        "has_adapters": bool(settings.adapter_paths)
    }
    if model is None:
        return EngineOptions(**options)
    method = choose_method(settings.method, model.source)
    require_suitable_cache(settings, method)
    context = context_length(model.config, settings.max_model_len, settings.kv_cache_tokens)
    return EngineOptions(method=method, context=context, **options)


def model_for(settings: Settings, source: ModelSource, progress: Progress) -> Model:
    """Calibrated, if its precision needs that. What this machine cannot run is refused before."""
    model = Model(source)
    if calibrated_folder(settings, model):
        candidates(options_for(settings, model), model)
    return calibrated(settings, model, progress)


def prepare_to_serve(settings: Settings, progress: Progress) -> Prepared:
    """Plans are left to the replicas: compiling here would hold a part of the first GPU for good."""
    model = model_for(settings, settings.source(), progress)
    setup = options_for(settings, model)
    AdapterCache(model, settings.adapter_paths, settings.max_adapters)
    stored = read_calibration(settings, model.fingerprint, setup.method)
    choice = make_ready(model, setup, progress)
    if settings.plans:
        plans.adopt(settings.plans.expanduser(), plan_spec_for(setup, model, choice.gpus[0]))
    return Prepared(choice, setup.method, calibrated=stored is not None)


def build_ahead(
    settings: Settings, progress: Progress, target: str | None, output: Path | None
) -> Prepared:
    """The build may be for another machine, so it need not fit this one."""
    model = Model(settings.source())
    setup = options_for(settings, model)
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
    spec = plan_spec_for(setup, model, next(iter(devices.visible_gpus()), None), target)
    spec = replace(spec, model=calibrated(settings, model, progress))
    folder = (output or setup.plans or spec.cache_folder(setup.cache_dir)).expanduser()
    choice = BackendChoice("tensorrt", spec.precision, "it was asked for")
    return Prepared(choice, setup.method, plans.build(folder, spec, progress), spec.library.target)


def load_engine(settings: Settings, text: ModelText, progress: Progress = silent) -> Engine:
    engine = Engine.load(
        model_for(settings, text.source, progress),
        method=settings.method,
        mask_token_id=text.limits.mask_token_id,
        stop_token_ids=text.limits.stop_token_ids,
        max_model_len=text.limits.max_model_len,
        self_check=settings.self_check,
        adapters=settings.adapters,
        adapter_dir=settings.adapter_dir,
        max_adapters=settings.max_adapters,
        progress=progress,
        **settings.backend_options(),
    )
    # Unless torch runs the model on a CPU it only samples, and its idle threads would spin.
    share = (settings.threads or usable_cores()) // settings.tensor_parallel_size
    torch.set_num_threads(1 if engine.backend != "torch" or engine.choice.gpus else max(1, share))
    return engine


def start_async_engine(
    engine: Engine, settings: Settings, text: ModelText, name: str = "local"
) -> AsyncEngine:
    return AsyncEngine(
        engine.loop,
        text.tokenizer,
        profile_of(engine, settings),
        name=name,
        max_requests=settings.max_sequences + settings.max_queue,
        stall_seconds=settings.stall_seconds,
    )
