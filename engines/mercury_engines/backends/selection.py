"""Lists the back ends that may run a model on this machine, best first, and says why."""

from dataclasses import replace

from mercury_engines import devices
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import loader_of
from mercury_engines.backends.registry import BACKENDS, devices_for
from mercury_engines.backends.tensorrt.specs import plan_spec_for
from mercury_engines.devices import Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.options import EngineOptions


def candidates(options: EngineOptions, model: Model | None) -> list[BackendChoice]:
    """Returns the best choice followed by its fallbacks. Without a model, only the machine is considered."""
    backend, reason = _named_backend(options)
    allowed = devices_for(backend, options.device)
    if not allowed:
        raise MercuryError(f"back end {backend} does not run on device {options.device}")
    # Listing GPUs fails with an old driver, so it is done only if one might be used.
    gpus = tuple(devices.visible_gpus()) if "cuda" in allowed else ()
    if options.device == "cuda" and not gpus:
        raise MercuryError("device is cuda, but torch sees no GPU; check that it is a CUDA build")
    if backend != "auto":
        if fault := loader_of(backend).unsupported_reason(model, options):
            raise MercuryError(f"cannot use back end {backend}, because {fault}")
        return loader_of(backend).choices(model, options, gpus, reason)
    if gpus:
        return _on_gpu(options, model, gpus, "a CUDA device is present")
    if options.precision == "bf16":
        return loader_of("torch").choices(model, options, gpus, "it alone runs bf16 here")
    reason = "there is no CUDA device" if "cuda" in allowed else "the CPU was asked for"
    return _on_cpu(options, model, reason)


def needs_calibration(source: ModelSource, precision: str) -> bool:
    return precision in ("int4", "fp8") and not (source.is_quantised or source.dummy)


def _named_backend(options: EngineOptions) -> tuple[str, str]:
    """Returns the back end that the options name or imply, or else `auto`, with the reason."""
    backend, reason = options.backend, "it was asked for"
    if backend not in ("auto", *BACKENDS):
        raise MercuryError(f"there is no back end {backend!r}; use {' or '.join(BACKENDS)}")
    is_sharded = options.tensor_parallel_size > 1 and backend != "tensorrt"
    implied = (
        (is_sharded, "torch", "tensor_parallel_size above 1"),
        (options.kernels != "auto", "torch", "the setting kernels"),
        (options.plans is not None, "tensorrt", "the setting plans"),
    )
    for is_set, needed, cause in implied:
        if is_set and backend not in ("auto", needed):
            raise MercuryError(f"{cause} needs back end {needed}, not {backend}")
        if is_set and backend == "auto":
            backend, reason = needed, f"{cause} needs it"
    return backend, reason


def _on_gpu(
    options: EngineOptions, model: Model | None, gpus: tuple[Gpu, ...], reason: str
) -> list[BackendChoice]:
    """This order holds until `timing.fastest_first` has compared the first of each back end."""
    *triton, plain = loader_of("torch").choices(model, options, gpus, reason)
    try:
        reason = f"{plain.reason}; TensorRT can take the model"
        compiled = loader_of("tensorrt").choices(model, options, gpus, reason)
        is_masked = options.method == "masked"
        spec = plan_spec_for(options, model, gpus[0]) if model and is_masked else None
        if spec and spec.ranges.widest < options.context:
            raise MercuryError("its plans would not hold a canvas as long as max_model_len")
    except MercuryError as error:
        return [
            replace(c, reason=f"{c.reason}; not tensorrt, because {error}")
            for c in (*triton, plain)
        ]
    return [*triton, *compiled, plain]


def _on_cpu(options: EngineOptions, model: Model | None, reason: str) -> list[BackendChoice]:
    name = "torch" if loader_of("onnxruntime").unsupported_reason(model, options) else "onnxruntime"
    (general,) = loader_of(name).choices(model, options, (), reason)
    if general.precision == "fp32" and options.precision == "auto":
        general = replace(general, precision="int8")
    is_imported = model and model.source.imported
    if general.precision == "fp32" or (general.precision == "fp8" and not is_imported):
        return [general]
    if fault := loader_of("native").unsupported_reason(model, options):
        return [replace(general, reason=f"{reason}; not native, because {fault}")]
    fastest = replace(
        general, backend="native", kernels=None, reason=f"{reason}, and it is the fastest on a CPU"
    )
    return [fastest, general]
