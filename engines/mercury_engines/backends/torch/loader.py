"""Chooses the torch back end's kernels, and opens it on one device or several."""

from dataclasses import replace
from importlib import util

from mercury_engines.backends import memory
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import BackendLoader, OpenedBackend, precision_for
from mercury_engines.backends.parallel.leader import ShardedBackend
from mercury_engines.backends.parallel.shard import require_divisible
from mercury_engines.backends.torch.placement import open_torch, spread_by_layer
from mercury_engines.backends.torch.rank import TorchRank
from mercury_engines.devices import AMPERE, Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions
from mercury_engines.progress import Progress


class TorchLoader(BackendLoader):
    """Offers the kernels that were asked for, or else Triton's and then plain ones."""

    def choices(
        self, model: Model | None, options: EngineOptions, gpus: tuple[Gpu, ...], reason: str
    ) -> list[BackendChoice]:
        size = options.tensor_parallel_size
        precision = precision_for("torch", options.precision, gpus, model)
        require_divisible(model, size, len(gpus), precision)
        choice = BackendChoice("torch", precision, reason, gpus)
        if size > 1 and options.has_adapters:
            raise MercuryError(
                "tensor_parallel_size above 1 cannot mix adapters; use merge_adapter"
            )
        kernels = "triton" if options.kernels == "auto" else options.kernels
        fault = _kernels_obstacle(kernels, choice, options, model)
        # Only plain kernels can spread one replica's layers over further GPUs.
        plain = replace(choice, kernels="plain", gpus=gpus if size == 1 else gpus[:size])
        best = plain if kernels == "plain" else replace(choice, kernels=kernels, gpus=gpus[:size])
        if not fault:
            return [best, plain] if options.kernels == "auto" else [best]
        if options.kernels != "auto":
            raise MercuryError(f"cannot use {kernels} kernels, because {fault}")
        return [replace(plain, reason=f"{reason}; not triton, because {fault}") if gpus else plain]

    def open(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> OpenedBackend:
        if options.tensor_parallel_size > 1:
            return OpenedBackend(ShardedBackend(TorchRank, model, choice, options), choice)
        gpu = choice.gpus[0] if choice.gpus else None
        try:
            num_pages = memory.affordable_pages(model, choice, options, gpu)
        except MercuryError:
            if len(choice.gpus) < 2:
                raise
            return OpenedBackend(spread_by_layer(model, choice, options), choice)
        return OpenedBackend(open_torch(model, choice, options, num_pages, gpu), choice)


def _kernels_obstacle(
    kernels: str, choice: BackendChoice, options: EngineOptions, model: Model | None
) -> str | None:
    if kernels == "plain":
        return None
    if not choice.gpus or choice.gpus[0].capability < AMPERE:
        return "there is no GPU of compute capability 8.0 or later"
    for package in ("triton", kernels):
        if not util.find_spec(package.replace("-", "_")):
            return f"{package} is not installed"
    if kernels == "triton":
        return None
    if choice.precision == "fp32":
        return "it does not run fp32"
    if options.variant.int8_cache:
        return "it does not read an int8 cache"
    layers = model.config.cache_layers if model else ()
    if any(layer.window or layer.head_size % 8 or layer.head_size > 256 for layer in layers):
        return "it does not take this model's head size or sliding window"
    if any(layer.is_causal for layer in layers):
        return "it does not take this drafter's causal layers"
    if model and model.denoiser:
        return "its pages are too long for the denoiser's window"
    return None
