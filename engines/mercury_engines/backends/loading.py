"""Opens the best back end that loads and gives the reference outputs."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from mercury_engines.backends import builds, memory
from mercury_engines.backends.base import Backend
from mercury_engines.backends.eager.backend import TorchBackend
from mercury_engines.backends.eager.loader import affordable_pages, open_torch, place_layers
from mercury_engines.backends.native.backend import NativeBackend
from mercury_engines.backends.native.library import load_kernels
from mercury_engines.backends.parallel.leader import ShardedBackend
from mercury_engines.backends.registry import CPU_BACKENDS
from mercury_engines.backends.selection import candidates, needs_calibration, plan_spec_for
from mercury_engines.backends.self_check import Reference
from mercury_engines.backends.tensorrt import plans
from mercury_engines.backends.tensorrt.backend import TensorRtBackend
from mercury_engines.errors import MercuryError
from mercury_engines.machine import usable_cores
from mercury_engines.models.model import Model
from mercury_engines.options import BackendChoice, EngineOptions
from mercury_engines.progress import Progress

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Opened:
    backend: Backend
    choice: BackendChoice
    max_span: int | None = None
    """The most positions of one sequence that a pass can take."""


def open_backend(
    model: Model, setup: EngineOptions, self_check: bool | None, progress: Progress
) -> Opened:
    """`self_check` defaults to true on a GPU."""
    choices = _ready(model, setup, progress)  # So a refusal comes before the slow reference.
    checks = bool(choices[-1].gpus) if self_check is None else self_check
    reference = Reference(model, choices[-1], progress) if checks else None
    return _first_success(choices, lambda each: _checked(model, each, setup, reference, progress))


def make_ready(model: Model, setup: EngineOptions, progress: Progress) -> BackendChoice:
    """Refuses or builds what can be without a GPU, whose memory is left to whoever will use it."""
    return _ready(model, setup, progress)[0]


def _ready(model: Model, setup: EngineOptions, progress: Progress) -> list[BackendChoice]:
    """The first candidate whose build succeeds, and its fallbacks."""
    choices = _possible(model, setup)
    untried = list(choices)

    def built(choice: BackendChoice) -> BackendChoice:
        untried.pop(0)
        if choice.backend in CPU_BACKENDS:
            builds.build(model, choice, setup.cache_dir, progress, setup.variant)
        return choice

    first = _first_success(choices, built)
    return [first, *untried]


def _possible(model: Model, setup: EngineOptions) -> list[BackendChoice]:
    """The candidates, unless the model is at fault in a way that no fallback would mend."""
    first, *fallbacks = candidates(setup, model)
    if needs_calibration(model.source, first.precision):
        raise MercuryError(
            f"{first.precision} needs calibration; load the folder that "
            f"`mercury optimize --precision {first.precision}` writes"
        )
    if not first.gpus:
        memory.cpu_cache_tokens(model, first, setup)
    return [first, *fallbacks]


def _first_success(choices: Sequence[BackendChoice], attempt: Callable[[BackendChoice], T]) -> T:
    *hopefuls, last = choices
    failures = ""
    for choice in hopefuls:
        try:
            return attempt(replace(choice, reason=choice.reason + failures))
        except Exception as error:  # A compiler, a driver or a kernel may raise anything.
            logger.warning("Falling back from %s: %s", choice, error)
            failures += f"; not {choice}, because {error}"
        gc.collect()  # The next needs its memory.
    return attempt(replace(last, reason=last.reason + failures))


def _checked(
    model: Model,
    choice: BackendChoice,
    setup: EngineOptions,
    reference: Reference | None,
    progress: Progress,
) -> Opened:
    opened = _open(model, choice, setup, progress)
    try:
        if reference:
            reference.compare(opened.backend, choice)
    except BaseException:
        opened.backend.close()
        raise
    return opened


def _open(model: Model, choice: BackendChoice, setup: EngineOptions, progress: Progress) -> Opened:
    if choice.backend == "tensorrt":
        return _open_tensorrt(model, choice, setup, progress)
    if setup.tensor_parallel_size > 1:
        return Opened(ShardedBackend(model, choice, setup), choice)
    gpu = choice.gpus[0] if choice.gpus else None
    try:
        num_pages = affordable_pages(model, choice, setup, gpu)
    except MercuryError:
        if len(choice.gpus) < 2:
            raise
        return Opened(_spread_by_layer(model, choice, setup), choice)
    if choice.backend == "torch":
        return Opened(open_torch(model, choice, setup, num_pages, gpu), choice)
    folder = builds.build(model, choice, setup.cache_dir, progress, setup.variant)
    threads = setup.threads or usable_cores()
    if choice.backend == "native":
        kernels = load_kernels(setup.cache_dir)
        return Opened(NativeBackend(model, num_pages, folder, threads, kernels), choice)
    from mercury_engines.backends.onnx.backend import OnnxRuntimeBackend  # Optional beside torch.

    backend = OnnxRuntimeBackend(model, num_pages, memory.PAGE_SIZE, folder, threads, setup.variant)
    return Opened(backend, choice)


def _open_tensorrt(
    model: Model, choice: BackendChoice, setup: EngineOptions, progress: Progress
) -> Opened:
    (gpu,) = choice.gpus
    affordable_pages(model, choice, setup, gpu)  # Fails before the long build, not after it.
    spec = plan_spec_for(setup, model, gpu)
    if setup.plans:
        folder = setup.plans.expanduser()
        spec = plans.adopt(folder, spec)
    else:
        folder = plans.build(spec.cache_folder(setup.cache_dir), spec, progress)
    free = gpu.free_bytes()

    def count_pages() -> int:
        tokens = memory.gpu_cache_tokens(
            model, choice, setup, free, max(0, free - gpu.free_bytes())
        )
        return memory.pages_for(tokens, choice)

    return Opened(TensorRtBackend(spec, folder, gpu, count_pages), choice, spec.ranges.widest)


def _spread_by_layer(model: Model, choice: BackendChoice, setup: EngineOptions) -> Backend:
    dtype = memory.dtype_of(choice)
    num_pages = memory.pages_for(memory.cpu_cache_tokens(model, choice, setup), choice)
    free = [gpu.free_bytes() for gpu in choice.gpus]
    devices = place_layers(model, dtype, num_pages * memory.PAGE_SIZE, free, choice.precision)
    return TorchBackend(
        model,
        num_pages,
        memory.PAGE_SIZE,
        dtype,
        devices,
        precision=choice.precision,
        int8_cache=setup.variant.int8_cache,
    )
