"""Decides which plans a model needs, and where they are built."""

from pathlib import Path

from mercury_engines.backends.loader import has_fp8, onnx_obstacle, precision_for
from mercury_engines.backends.tensorrt import plans
from mercury_engines.backends.tensorrt.library import find_library
from mercury_engines.backends.tensorrt.plans import PlanSpec
from mercury_engines.backends.tensorrt.ranges import PluginRanges, Ranges, require_compilable
from mercury_engines.devices import FIRST_WITH_FP8, Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import PLUGIN, EngineOptions
from mercury_engines.progress import Progress


def build_plans(spec: PlanSpec, options: EngineOptions, progress: Progress) -> Path:
    folder = options.plans or spec.cache_folder(options.cache_dir)
    return plans.build(folder.expanduser(), spec, progress)


def plan_spec_for(
    options: EngineOptions,
    model: Model,
    gpu: Gpu | None,
    target: str | None = None,
    kernels: str | None = None,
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
    kind = PluginRanges if kernels == PLUGIN else Ranges
    ranges = kind.of(model.config, options.method, options.context, options.prefill_tokens(kernels))
    return PlanSpec(model, library, precision, ranges, options.variant)
