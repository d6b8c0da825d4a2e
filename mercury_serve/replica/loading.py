"""Loads an engine from the settings, and runs the checks and builds that can be done ahead of serving."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from mercury_engines import Engine, MercuryError, devices
from mercury_engines.backends import memory
from mercury_engines.backends.builds import cache_root, require_writable_cache
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import loader_of
from mercury_engines.backends.opening import prepare_backend
from mercury_engines.backends.registry import BACKENDS
from mercury_engines.backends.selection import candidates, needs_calibration
from mercury_engines.backends.tensorrt.library import DATA_CENTRE, installed
from mercury_engines.backends.tensorrt.loader import takes_plugin
from mercury_engines.backends.tensorrt.specs import build_plans, plan_spec_for
from mercury_engines.backends.timing import fastest_first
from mercury_engines.checksums import is_intact, warn_of_rebuild, write_checksums
from mercury_engines.drafters.composite import plan_draft_model
from mercury_engines.machine import usable_cores
from mercury_engines.models.config import context_length
from mercury_engines.models.methods import choose_editing, choose_method
from mercury_engines.models.model import Model
from mercury_engines.models.sources.drafts import with_drafter
from mercury_engines.models.sources.source import QUANTISATION_VERSION, ModelSource, locate
from mercury_engines.models.weights.packed import GROUP, GROUP_SIZES
from mercury_engines.options import PLUGIN, EngineOptions
from mercury_engines.progress import Progress, silent
from mercury_engines.runtime.adapter_cache import AdapterCache
from mercury_serve.config import Settings
from mercury_serve.replica.async_engine import AsyncEngine
from mercury_serve.replica.profile import profile_of, read_calibration
from mercury_serve.text.datasets import calibration_prompts
from mercury_serve.text.defaults import require_suitable_cache
from mercury_serve.text.model_text import ModelText

_CHECKSUMS = "checksums.json"
_RAY_BYTES = 1_400_000_000  # Ray's processes, a gateway, and a replica before it loads a model.
_FOR_CALIBRATION = {
    "method",
    "token_editing",
    "mask_token_id",
    "device",
    "cuda_graphs",
    "threads",
    "cache_dir",
    "gpu_memory_utilization",
}


def quantised_folder(settings: Settings, model: Model) -> Path | None:
    """Returns where the model's quantised copy is cached, or None if its precision needs no calibration."""
    if not needs_calibration(model.source, settings.precision):
        return None
    group = "" if _group_size(settings) == GROUP else f"-g{_group_size(settings)}"
    name = f"{model.fingerprint}-{settings.precision}{group}-v{QUANTISATION_VERSION}"
    return cache_root(settings.cache_dir) / "quantised" / name


def _group_size(settings: Settings) -> int:
    is_compiled = settings.backend == "tensorrt" and DATA_CENTRE in installed()
    return GROUP_SIZES[1] if is_compiled and settings.precision == "int4" else GROUP


def calibrated(settings: Settings, model: Model, progress: Progress) -> Model:
    """Returns the model, or its quantised copy if the precision needs one. A missing copy is made first."""
    folder = quantised_folder(settings, model)
    if folder is None:
        return model
    if not _is_usable(folder):
        from mercury_engines.optimize.job import QuantTarget, default_prompt_count, optimize

        text, target = (
            ModelText.load(settings),
            QuantTarget(precision=settings.precision, group_size=_group_size(settings)),
        )
        count = default_prompt_count(model, settings.device)
        prompts = calibration_prompts(None, text, count, target.answer_tokens)
        require_writable_cache(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_usable(folder):
                warn_of_rebuild(folder)
                shutil.rmtree(folder, ignore_errors=True)
                options = calibration_options(settings, text)
                optimize(model, prompts, folder, target, options=options, progress=progress)
                write_checksums(folder / _CHECKSUMS, list(folder.iterdir()))
    return Model(locate(folder))


def _is_usable(folder: Path) -> bool:
    """A folder without checksums is kept, because it is a stored format and takes minutes to make again."""
    return is_intact(folder / _CHECKSUMS) if (folder / _CHECKSUMS).exists() else folder.exists()


def calibration_options(settings: Settings, text: ModelText) -> dict[str, object]:
    """Returns the `Engine.load` keywords for the engines that a calibration loads."""
    stops = {"stop_token_ids": text.limits.stop_token_ids}
    return settings.model_dump(include=_FOR_CALIBRATION) | stops


@dataclass(frozen=True)
class Prepared:
    """What a check or build ahead of serving has chosen and made."""

    choice: BackendChoice
    method: str
    folder: Path | None = None
    """Where the built graphs are, or None for a back end that needs none."""
    target: str | None = None
    calibrated: bool = False


def options_for(settings: Settings, model: Model | None) -> EngineOptions:
    options = EngineOptions(**settings.engine_options(), has_adapters=bool(settings.adapter_paths))
    if model is None:
        return options
    method = choose_method(settings.method, model.source)
    choose_editing(settings.token_editing, model.source)  # Raises if the model cannot edit.
    require_suitable_cache(settings, method)
    context = context_length(model.config, settings.max_model_len, settings.kv_cache_tokens)
    return replace(options, method=method, context=context)


def model_for(settings: Settings, source: ModelSource, progress: Progress) -> Model:
    """Returns the model to load. Settings that this machine cannot run are refused before any calibration."""
    model = Model(source)
    if quantised_folder(settings, model):
        candidates(options_for(settings, model), model)
    return calibrated(settings, model, progress)


def prepare_to_serve(settings: Settings, progress: Progress, with_ray: bool) -> Prepared:
    """Checks and builds all but TensorRT plans. Compiling those here would hold memory on GPU 0 for good."""
    model = _with_drafter(settings, model_for(settings, settings.source(), progress))
    options = options_for(settings, model)
    AdapterCache(model, settings.adapter_paths, settings.max_adapters)  # Checks the adapters.
    draft_bytes = _build_draft_model(settings, model, options, progress)
    reserved = draft_bytes + (_RAY_BYTES if with_ray else 0)
    stored = read_calibration(settings, model.fingerprint, options.method)
    choice = prepare_backend(model, replace(options, reserved_bytes=reserved), progress)
    if settings.plans:  # `is_built` raises if the given plans do not fit.
        loader_of(choice.backend).is_built(model, choice, options)
    return Prepared(choice, options.method, calibrated=stored is not None)


def build_ahead(
    settings: Settings, progress: Progress, target: str | None, output: Path | None
) -> Prepared:
    """Builds for `mercury build`. The result may be for another machine, so it need not fit this one."""
    original = Model(settings.source())
    model = _with_drafter(settings, original)
    options = options_for(settings, model)
    _build_draft_model(settings, model, options, progress)
    if target is None and output is None:
        candidates(options, model)  # Refusals precede the calibration.
        model = _with_drafter(settings, calibrated(settings, original, progress))
        choice = fastest_first(model, candidates(options, model), options, progress)[0]
        loader = loader_of(choice.backend)
        loader.build_for_other_machines(options)
        folder = loader.build(model, choice, options, progress)
        target = choice.gpus[0].target if folder and choice.gpus else None
        return Prepared(choice, options.method, folder, target)
    if options.backend not in ("auto", "tensorrt"):
        message = f"--target and --output are for back end tensorrt, not {options.backend}"
        raise MercuryError(message)
    if options.tensor_parallel_size > 1:
        raise MercuryError(
            "each tensor-parallel rank has plans of its own; leave out --target and --output"
        )
    spec_for = partial(
        plan_spec_for, options, model, next(iter(devices.visible_gpus()), None), target
    )
    spec = spec_for(PLUGIN if takes_plugin(spec_for().library, options) else None)
    spec = replace(spec, model=calibrated(settings, model, progress))
    folder = build_plans(spec, replace(options, plans=output or options.plans), progress)
    choice = BackendChoice("tensorrt", spec.precision, "it was asked for")
    return Prepared(choice, options.method, folder, spec.library.target)


def _with_drafter(settings: Settings, model: Model) -> Model:
    source = with_drafter(model.source, settings.draft_source())
    return Model(source) if source.dflash_folder else model


def _build_draft_model(
    settings: Settings, model: Model, options: EngineOptions, progress: Progress
) -> int:
    """Returns the memory that it will take, with its KV cache."""
    source = settings.draft_source()
    if source is None or model.dflash_checkpoint:
        return 0
    draft, _, own_options = plan_draft_model(source, model, options)
    choice = prepare_backend(draft, own_options, progress)
    cache = (own_options.kv_cache_tokens or 0) * memory.token_bytes(draft, choice, own_options)
    return memory.weight_bytes(draft, choice) + cache


def load_engine(settings: Settings, text: ModelText, progress: Progress = silent) -> Engine:
    if settings.require_gpu and not devices.visible_gpus():
        raise MercuryError(
            "this replica was given a GPU, but torch sees none. Check that this is a CUDA build of torch, "
            "that the driver's libraries are on LD_LIBRARY_PATH, and that the pod has NVIDIA's "
            "runtimeClassName if the node needs one. To serve on the CPU, set require_gpu to false"
        )
    engine = Engine.load(
        model_for(settings, text.source, progress),
        method=settings.method,
        token_editing=settings.token_editing,
        mask_token_id=text.limits.mask_token_id,
        stop_token_ids=text.limits.stop_token_ids,
        draft_model=settings.draft_source(),
        self_check=settings.self_check,
        adapters=settings.adapters,
        adapter_dir=settings.adapter_dir,
        progress=progress,
        **settings.engine_options(),
    )
    # Unless torch runs the model on a CPU, it only samples. It then gets one thread, as idle ones would spin.
    share = (settings.threads or usable_cores()) // settings.tensor_parallel_size
    uses_torch_threads = BACKENDS[engine.backend].uses_torch_threads and not engine.choice.gpus
    torch.set_num_threads(max(1, share) if uses_torch_threads else 1)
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
