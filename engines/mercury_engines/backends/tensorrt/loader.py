"""Decides which TensorRT plans a model needs, builds them or checks the user's, and opens them."""

from pathlib import Path

from mercury_engines.backends import memory
from mercury_engines.backends.builds import cache_root, require_writable_cache
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import (
    BackendLoader,
    OpenedBackend,
    has_fp8,
    onnx_obstacle,
    precision_for,
)
from mercury_engines.backends.tensorrt import plans
from mercury_engines.backends.tensorrt.backend import TensorRtBackend
from mercury_engines.backends.tensorrt.library import find_library
from mercury_engines.backends.tensorrt.plans import PlanSpec
from mercury_engines.backends.tensorrt.ranges import Ranges, require_compilable
from mercury_engines.devices import FIRST_WITH_FP8, Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress


class Loader(BackendLoader):
    """Runs the plans in the `plans` setting if there is one, and otherwise builds them in the cache."""

    def choices(
        self, model: Model | None, options: EngineOptions, gpus: tuple[Gpu, ...], reason: str
    ) -> list[BackendChoice]:
        gpu = gpus[0] if gpus else None
        if model:
            precision = plan_spec_for(options, model, gpu).precision
        else:
            find_library(None, gpu)
            precision = precision_for(self.name, options.precision, gpus)
        return [BackendChoice(self.name, precision, reason, gpus[:1])]

    def is_built(self, model: Model | None, choice: BackendChoice, options: EngineOptions) -> bool:
        spec = model and plan_spec_for(options, model, choice.gpus[0])
        if spec and options.plans:
            plans.adopt(options.plans.expanduser(), spec)
        elif not (spec and plans.is_built(spec.cache_folder(options.cache_dir), spec)):
            require_writable_cache(cache_root(options.cache_dir))
            return False
        return True

    def build(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> Path:
        return build_plans(plan_spec_for(options, model, choice.gpus[0]), options, progress)

    def open(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> OpenedBackend:
        (gpu,) = choice.gpus
        memory.affordable_pages(model, choice, options, gpu)  # Fails before the long build.
        spec = plan_spec_for(options, model, gpu)
        if options.plans:
            spec = plans.adopt(folder := options.plans.expanduser(), spec)
        else:
            folder = build_plans(spec, options, progress)
        free = gpu.free_bytes()

        def count_pages() -> int:
            loaded = max(0, free - gpu.free_bytes())
            tokens = memory.gpu_cache_tokens(model, choice, options, free, loaded)
            return memory.pages_for(tokens, choice)

        return OpenedBackend(
            TensorRtBackend(spec, folder, gpu, count_pages), choice, spec.ranges.widest
        )


def build_plans(spec: PlanSpec, options: EngineOptions, progress: Progress) -> Path:
    folder = options.plans or spec.cache_folder(options.cache_dir)
    return plans.build(folder.expanduser(), spec, progress)


def plan_spec_for(
    options: EngineOptions, model: Model, gpu: Gpu | None, target: str | None = None
) -> PlanSpec:
    """Describes the plans for `target`, which defaults to the compute capability of `gpu`."""
    require_compilable(model.config)
    if fault := onnx_obstacle(model, options):
        raise MercuryError(f"TensorRT cannot be used, because {fault}; use back end torch")
    library = find_library(target, gpu)
    precision = precision_for("tensorrt", options.precision, model=model)
    if has_fp8(model, precision) and int(library.target[2:]) < FIRST_WITH_FP8:
        raise MercuryError(
            f"fp8 needs sm{FIRST_WITH_FP8} or later, not {library.target}; use int8 or int4"
        )
    if options.has_adapters:
        raise MercuryError("TensorRT cannot mix adapters; use merge_adapter, or back end torch")
    ranges = Ranges.of(model.config, options.method, options.context, options.prefill_tokens())
    return PlanSpec(model, library, precision, ranges, options.variant)
