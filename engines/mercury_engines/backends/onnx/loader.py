"""Builds and opens the ONNX Runtime back end. Its libraries are imported only when they are needed."""

from pathlib import Path

from mercury_engines.backends import memory
from mercury_engines.backends.builds import PrebuiltLoader
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import OpenedBackend, onnx_obstacle
from mercury_engines.backends.onnx.format import GRAPH_VERSION
from mercury_engines.machine import usable_cores
from mercury_engines.models.model import Model
from mercury_engines.options import EngineOptions, Variant
from mercury_engines.progress import Progress


class OnnxRuntimeLoader(PrebuiltLoader):
    """The ONNX Runtime back end's entry in the registry."""

    cache_name, version = "onnx", GRAPH_VERSION

    def unsupported_reason(self, model: Model | None, options: EngineOptions) -> str | None:
        return onnx_obstacle(model, options)

    def export(
        self, model: Model, precision: str, folder: Path, progress: Progress, variant: Variant
    ) -> None:
        from mercury_engines.backends.onnx.export import export

        export(model, precision, folder, progress, variant=variant)

    def open(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> OpenedBackend:
        from mercury_engines.backends.onnx.backend import OnnxRuntimeBackend

        sizes = memory.affordable_pages(model, choice, options), memory.PAGE_SIZE
        folder = self.build(model, choice, options, progress)
        threads = options.threads or usable_cores()
        return OpenedBackend(
            OnnxRuntimeBackend(model, *sizes, folder, threads, options.variant), choice
        )
