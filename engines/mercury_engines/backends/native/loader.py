"""Decides which models the native kernels can run, and builds and opens the back end."""

from dataclasses import replace
from pathlib import Path

from mercury_engines.backends import memory
from mercury_engines.backends.builds import PrebuiltLoader
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import OpenedBackend
from mercury_engines.backends.native.backend import NativeBackend
from mercury_engines.backends.native.export import export
from mercury_engines.backends.native.library import compile_all, load_kernels
from mercury_engines.backends.native.program import PROGRAM_VERSION
from mercury_engines.errors import MercuryError
from mercury_engines.machine import usable_cores
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions, Variant
from mercury_engines.progress import Progress

_HEAD_SIZES = range(16, 257, 16)


class NativeLoader(PrebuiltLoader):
    """The native back end's entry in the registry."""

    cache_name, version = "native", PROGRAM_VERSION

    def unsupported_reason(self, model: Model | None, options: EngineOptions) -> str | None:
        """The first call compiles the kernels, since that is the only way to know that they compile."""
        if model:
            config, last = model.config, model.config.cache_layers[-1]
            if config.family.gemma or config.logit_cap:
                return "it does not run Gemma's layers"
            if config.attention[0].head_size not in _HEAD_SIZES:
                return "it does not take this model's head size"
            is_partly_rotary = config.dflash and 2 * len(last.rope.frequencies) < last.head_size
            if len(set(config.layer_heads)) > 1 or is_partly_rotary:
                return "it needs a drafter whose key-value heads are like the model's"
        try:
            load_kernels(options.cache_dir)
        except MercuryError as error:
            return str(error)
        return None

    def kernels(self, choice: BackendChoice, options: EngineOptions) -> str:
        return load_kernels(options.cache_dir).instruction_set

    def build_for_other_machines(self, options: EngineOptions) -> None:
        compile_all(options.cache_dir)

    def folder(self, model: Model, choice: BackendChoice, options: EngineOptions) -> Path:
        """One build serves both types of KV cache."""
        return super().folder(model, choice, replace(options, kv_cache_dtype="auto"))

    def export(
        self, model: Model, precision: str, folder: Path, progress: Progress, variant: Variant
    ) -> None:
        export(model, precision, folder, progress, variant.adapters)

    def open(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> OpenedBackend:
        num_pages = memory.affordable_pages(model, choice, options)
        folder = self.build(model, choice, options, progress)
        kernels = load_kernels(options.cache_dir)
        threads = options.threads or usable_cores()
        backend = NativeBackend(model, num_pages, folder, threads, kernels, options.variant)
        return OpenedBackend(backend, choice)
