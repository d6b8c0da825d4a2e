"""Lists the back ends that may run a model on this machine, best first, and says why."""

from dataclasses import replace
from importlib import util

from mercury_engines.backends.cuda import devices
from mercury_engines.backends.cuda.devices import AMPERE, FIRST_WITH_FP8, Gpu
from mercury_engines.backends.native.support import obstacle
from mercury_engines.backends.parallel.shard import shard_config
from mercury_engines.backends.registry import CPU_BACKENDS, PRECISIONS, stays_on_cpu
from mercury_engines.backends.tensorrt.library import find_library
from mercury_engines.backends.tensorrt.plans import PlanSpec
from mercury_engines.backends.tensorrt.ranges import Ranges, require_compilable
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.models.source import ModelSource
from mercury_engines.options import BackendChoice, EngineOptions

KERNELS = ("triton", "flash-attn", "plain")
_ASKED = "it was asked for"


def candidates(setup: EngineOptions, model: Model | None) -> list[BackendChoice]:
    """The first is the choice, and the rest are its fallbacks. Without a model, only the machine counts."""
    backend, reason = _named_backend(setup)
    if backend == "native" and (fault := obstacle(setup, model)):
        raise MercuryError(f"cannot use back end native, because {fault}")
    if backend in CPU_BACKENDS:
        return [
            BackendChoice(backend, precision_for(backend, setup.precision, model=model), reason)
        ]
    if stays_on_cpu(backend, setup.precision):
        return _on_cpu(setup, model, "only a CPU multiplies in int8")
    gpus = tuple(devices.visible_gpus())  # Not sooner, since an old driver makes it fail.
    if backend == "tensorrt":
        return [_tensorrt(setup, model, gpus, reason)]
    if backend == "torch":
        return _torch(setup, model, gpus, reason)
    if gpus:
        return _on_gpu(setup, model, gpus, "a CUDA device is present")
    if setup.precision == "bf16":
        return _torch(setup, model, gpus, "it alone runs bf16 here")
    return _on_cpu(setup, model, "there is no CUDA device")


def needs_calibration(source: ModelSource, precision: str) -> bool:
    return precision in ("int4", "fp8") and not (source.quantised or source.dummy)


def precision_for(
    backend: str, asked: str, gpus: tuple[Gpu, ...] = (), model: Model | None = None
) -> str:
    offered, stored = PRECISIONS[backend], model.source.quantised if model else None
    if stored and asked not in ("auto", stored.precision):
        raise MercuryError(
            f"this model's weights are already {stored.precision}; for {asked}, use {stored.original.model}"
        )
    if asked == "auto" and not stored:
        return offered[0] if not gpus else "bf16" if gpus[0].capability >= AMPERE else "fp32"
    if _has_fp8(model, asked) and "fp8" not in offered:
        raise MercuryError(
            f"{backend} cannot run precision 'fp8', which needs a GPU of sm{FIRST_WITH_FP8} or later; "
            "use int8 or int4, or back end torch to try its accuracy slowly"
        )
    if not stored and asked not in offered:
        raise MercuryError(f"{backend} cannot run precision {asked!r}; use {' or '.join(offered)}")
    return stored.precision if stored else asked


def plan_spec_for(
    setup: EngineOptions, model: Model, gpu: Gpu | None, target: str | None = None
) -> PlanSpec:
    """The plans for `target`, which defaults to `gpu`."""
    require_compilable(model.config)
    library = find_library(target, gpu)
    precision = precision_for("tensorrt", setup.precision, model=model)
    if _has_fp8(model, precision) and int(library.target[2:]) < FIRST_WITH_FP8:
        raise MercuryError(
            f"fp8 needs sm{FIRST_WITH_FP8} or later, not {library.target}; use int8 or int4"
        )
    if setup.has_adapters:
        raise MercuryError("TensorRT cannot mix adapters; use merge_adapter, or back end torch")
    return PlanSpec(
        model,
        library,
        precision,
        Ranges.of(model.config, setup.method, setup.context, setup.prefill_tokens()),
        setup.variant,
    )


def _has_fp8(model: Model | None, precision: str) -> bool:
    stored = model and model.source.quantised
    return "fp8" in (stored.kinds if stored else [precision])


def _named_backend(setup: EngineOptions) -> tuple[str, str]:
    """The one that the settings ask for or imply, or else `auto`."""
    if setup.backend not in ("auto", *PRECISIONS):
        raise MercuryError(f"there is no back end {setup.backend!r}; use {' or '.join(PRECISIONS)}")
    if setup.kernels not in ("auto", *KERNELS):
        raise MercuryError(f"kernels must be auto, {' or '.join(KERNELS)}, not {setup.kernels!r}")
    if setup.kv_cache_dtype not in ("auto", "int8"):
        raise MercuryError(f"kv_cache_dtype must be auto or int8, not {setup.kv_cache_dtype!r}")
    backend, reason = setup.backend, _ASKED
    implied = (
        (setup.tensor_parallel_size > 1, "torch", "tensor_parallel_size above 1"),
        (setup.kernels != "auto", "torch", "the setting kernels"),
        (setup.plans is not None, "tensorrt", "the setting plans"),
    )
    for is_set, needed, cause in implied:
        if is_set and backend not in ("auto", needed):
            raise MercuryError(f"{cause} needs back end {needed}, not {backend}")
        if is_set and backend == "auto":
            backend, reason = needed, f"{cause} needs it"
    return backend, reason


def _on_gpu(
    setup: EngineOptions, model: Model | None, gpus: tuple[Gpu, ...], reason: str
) -> list[BackendChoice]:
    """Paged kernels come before TensorRT, which copies the cache out of its pages in every layer."""
    *paged, plain = _torch(setup, model, gpus, reason)
    try:
        compiled = _tensorrt(setup, model, gpus, f"{plain.reason}; TensorRT can take the model")
        if (
            model
            and setup.method == "masked"
            and plan_spec_for(setup, model, gpus[0]).ranges.widest < setup.context
        ):
            raise MercuryError("its plans would not hold a canvas as long as max_model_len")
    except MercuryError as error:
        return [*paged, replace(plain, reason=f"{plain.reason}; not tensorrt, because {error}")]
    return [*paged, compiled, plain]


def _on_cpu(setup: EngineOptions, model: Model | None, reason: str) -> list[BackendChoice]:
    general = BackendChoice(
        "onnxruntime", precision_for("onnxruntime", setup.precision, model=model), reason
    )
    if general.precision != "int8":
        return [general]
    if fault := obstacle(setup, model):
        return [replace(general, reason=f"{reason}; not native, because {fault}")]
    return [BackendChoice("native", "int8", f"{reason}, and it is the fastest on a CPU"), general]


def _tensorrt(
    setup: EngineOptions, model: Model | None, gpus: tuple[Gpu, ...], reason: str
) -> BackendChoice:
    gpu = gpus[0] if gpus else None
    if model:
        return BackendChoice(
            "tensorrt", plan_spec_for(setup, model, gpu).precision, reason, gpus[:1]
        )
    find_library(None, gpu)
    return BackendChoice(
        "tensorrt", precision_for("tensorrt", setup.precision, gpus), reason, gpus[:1]
    )


def _torch(
    setup: EngineOptions, model: Model | None, gpus: tuple[Gpu, ...], reason: str
) -> list[BackendChoice]:
    size = setup.tensor_parallel_size
    if size > 1 and model:
        shard_config(model, size)
    if 0 < len(gpus) < size:
        raise MercuryError(
            f"tensor_parallel_size is {size}, but this process sees {len(gpus)} of the GPUs"
        )
    choice = BackendChoice(
        "torch", precision_for("torch", setup.precision, gpus, model), reason, gpus
    )
    if size > 1 and choice.precision not in ("fp32", "bf16"):
        raise MercuryError(
            f"tensor_parallel_size above 1 needs bf16 or fp32, not {choice.precision}"
        )
    if size > 1 and setup.has_adapters:
        raise MercuryError("tensor_parallel_size above 1 cannot mix adapters; use merge_adapter")
    found = []
    for kernels in KERNELS if setup.kernels == "auto" else [setup.kernels]:
        fault = _kernels_fault(kernels, choice, setup, model)
        if fault and setup.kernels != "auto":
            raise MercuryError(f"cannot use {kernels} kernels, because {fault}")
        if fault and gpus:
            choice = replace(choice, reason=f"{choice.reason}; not {kernels}, because {fault}")
        if not fault:
            # Only plain kernels can spread one replica's layers over the GPUs that are left.
            spreads = kernels == "plain" and size == 1
            found.append(replace(choice, kernels=kernels, gpus=gpus if spreads else gpus[:size]))
    return found


def _kernels_fault(
    kernels: str, choice: BackendChoice, setup: EngineOptions, model: Model | None
) -> str | None:
    if kernels == "plain":
        return None
    if not choice.gpus or choice.gpus[0].capability < AMPERE:
        return "there is no GPU of compute capability 8.0 or later"
    for package in {"triton", kernels}:
        if not util.find_spec(package.replace("-", "_")):
            return f"{package} is not installed"
    if kernels == "triton":
        return None
    if choice.precision == "fp32":
        return "it does not run fp32"
    if setup.variant.int8_cache:
        return "it does not read an int8 cache"
    if model and any(
        a.window or a.head_size % 8 or a.head_size > 256 for a in model.config.attention
    ):
        return "it does not take this model's head size or sliding window"
    if model and model.denoiser:
        return "its pages are too long for the denoiser's window"
    return None
