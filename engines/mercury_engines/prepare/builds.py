"""Checks and builds a model ahead of serving, for this machine or for another."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mercury_engines import devices
from mercury_engines.backends import memory
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import loader_of
from mercury_engines.backends.opening import prepare_backend
from mercury_engines.backends.selection import candidates
from mercury_engines.backends.tensorrt.loader import takes_plugin
from mercury_engines.backends.tensorrt.specs import build_plans, plan_spec_for
from mercury_engines.backends.timing import fastest_first
from mercury_engines.errors import MercuryError
from mercury_engines.load_plan import LoadPlan
from mercury_engines.options import PLUGIN
from mercury_engines.prepare.calibration import ReadText, calibrated, weights_to_run
from mercury_engines.progress import Progress


class Built(NamedTuple):
    choice: BackendChoice
    folder: Path | None
    """Where the built graphs are, or None for a back end that needs none."""
    target: str | None


def prepare_to_serve(plan: LoadPlan, reserved_bytes: int, progress: Progress) -> BackendChoice:
    """Checks and builds all but TensorRT plans. Compiling those here would hold memory on GPU 0 for good."""
    plan.open_adapters()
    reserved_bytes += _build_draft_model(plan.draft, progress)
    options = replace(plan.options, reserved_bytes=reserved_bytes)
    choice = prepare_backend(plan.model, options, progress)
    if options.plans:
        # This raises if the given plans do not fit.
        loader_of(choice.backend).is_built(plan.model, choice, plan.options)
    return choice


def build(plan: LoadPlan, read_text: ReadText, progress: Progress) -> Built:
    """Fills the build cache. The result may be for a larger machine, so it need not fit this one's memory."""
    _build_draft_model(plan.draft, progress)
    model, options = weights_to_run(plan, read_text, progress).model, plan.options
    choice = fastest_first(model, candidates(options, model), options, progress)[0]
    loader = loader_of(choice.backend)
    loader.build_for_other_machines(options)
    folder = loader.build(model, choice, options, progress)
    return Built(choice, folder, choice.gpus[0].target if folder and choice.gpus else None)


def compile_plans(
    plan: LoadPlan, read_text: ReadText, progress: Progress, target: str | None, output: Path | None
) -> Built:
    """Builds TensorRT plans for the GPU `target`, which this machine need not have."""
    _build_draft_model(plan.draft, progress)
    options = plan.options
    if options.backend not in ("auto", "tensorrt"):
        message = f"--target and --output are for back end tensorrt, not {options.backend}"
        raise MercuryError(message)
    if options.tensor_parallel_size > 1:
        message = "each tensor-parallel rank has plans of its own; leave out --target and --output"
        raise MercuryError(message)
    gpu = next(iter(devices.visible_gpus()), None)
    spec_for = partial(plan_spec_for, options, plan.model, gpu, target)
    spec = spec_for(PLUGIN if takes_plugin(spec_for().library, options) else None)
    spec = replace(spec, model=calibrated(plan, read_text, progress).model)
    folder = build_plans(spec, replace(options, plans=output or options.plans), progress)
    choice = BackendChoice("tensorrt", spec.precision, "it was asked for")
    return Built(choice, folder, spec.library.target)


def _build_draft_model(plan: LoadPlan | None, progress: Progress) -> int:
    """Returns the memory that it will take, with its KV cache."""
    if plan is None:
        return 0
    model, options = plan.model, plan.options
    choice = prepare_backend(model, options, progress)
    cache = (options.kv_cache_tokens or 0) * memory.token_bytes(model, choice, options)
    return memory.weight_bytes(model, choice) + cache
