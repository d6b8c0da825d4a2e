"""Builds a model's TensorRT plans or checks the user's, and opens them."""

from dataclasses import replace
from importlib import util
from pathlib import Path

from mercury_engines.backends import memory
from mercury_engines.backends.builds import cache_root, require_writable_cache
from mercury_engines.backends.choice import BackendChoice
from mercury_engines.backends.loader import BackendLoader, OpenedBackend, precision_for
from mercury_engines.backends.parallel.leader import ShardedBackend
from mercury_engines.backends.parallel.rank import Rank
from mercury_engines.backends.parallel.shard import Shard, require_divisible
from mercury_engines.backends.tensorrt import plans
from mercury_engines.backends.tensorrt.backend import backend_for
from mercury_engines.backends.tensorrt.library import DATA_CENTRE, Library, find_library
from mercury_engines.backends.tensorrt.plans import PlanSpec
from mercury_engines.backends.tensorrt.specs import build_plans, plan_spec_for
from mercury_engines.devices import Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.models.model import Model
from mercury_engines.options import PLUGIN, EngineOptions
from mercury_engines.progress import Progress


class TensorRtLoader(BackendLoader):
    """Runs the plans in the `plans` setting if there is one, and otherwise builds them in the cache."""

    def choices(
        self, model: Model | None, options: EngineOptions, gpus: tuple[Gpu, ...], reason: str
    ) -> list[BackendChoice]:
        """Offers our attention plugin where the compiler takes one, and then TensorRT's own attention."""
        gpu, size = gpus[0] if gpus else None, options.tensor_parallel_size
        if model:
            spec = plan_spec_for(options, model, gpu)
            library, precision = spec.library, spec.precision
        else:
            library = find_library(None, gpu)
            precision = precision_for(self.name, options.precision, gpus)
        if size > 1 and options.plans:
            raise MercuryError("each tensor-parallel rank has plans of its own; leave out plans")
        require_divisible(model, size, len(gpus), precision)
        choice = BackendChoice(self.name, precision, reason, gpus[:size])
        if takes_plugin(library, options) and not options.plans:
            return [replace(choice, kernels=PLUGIN), choice]
        return [choice]

    def is_built(self, model: Model | None, choice: BackendChoice, options: EngineOptions) -> bool:
        specs = _specs(model, choice, options) if model else []
        if specs and options.plans:
            plans.adopt(options.plans.expanduser(), specs[0])
        elif not (
            specs and all(plans.is_built(s.cache_folder(options.cache_dir), s) for s in specs)
        ):
            require_writable_cache(cache_root(options.cache_dir))
            return False
        return True

    def build(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> Path:
        folders = [build_plans(spec, options, progress) for spec in _specs(model, choice, options)]
        return folders[0]

    def open(
        self, model: Model, choice: BackendChoice, options: EngineOptions, progress: Progress
    ) -> OpenedBackend:
        gpu, spec = choice.gpus[0], _specs(model, choice, options)[0]
        memory.affordable_pages(spec.model, choice, options, gpu)  # Fails before the long build.
        if options.plans:
            spec = plans.adopt(folder := options.plans.expanduser(), spec)
        else:
            folder = self.build(model, choice, options, progress)
        if options.tensor_parallel_size > 1:
            sharded = ShardedBackend(TensorRtRank, model, choice, options)
            return OpenedBackend(sharded, choice, spec.ranges.widest)
        free = gpu.free_bytes()

        def count_pages() -> int:
            loaded = max(0, free - gpu.free_bytes())
            tokens = memory.gpu_cache_tokens(model, choice, options, free, loaded)
            return memory.pages_for(tokens, choice)

        choice = replace(choice, kernels=PLUGIN if spec.has_plugin else None)
        backend = backend_for(spec)(spec, folder, gpu, count_pages, options.cuda_graphs)
        return OpenedBackend(backend, choice, spec.ranges.widest)


class TensorRtRank(Rank):
    """A tensor-parallel rank whose all-reduces are in its plans. The leader has built every rank's."""

    def load(self, num_pages: int) -> None:
        gpu, options = self._choice.gpus[self._index], self._options
        spec = plan_spec_for(options, self._shard, gpu, kernels=self._choice.kernels)
        folder = spec.cache_folder(options.cache_dir)
        self.backend = backend_for(spec)(
            spec, folder, gpu, lambda: num_pages, options.cuda_graphs, lambda: self._communicator
        )

    def join(self, rendezvous: str) -> None:
        super().join(rendezvous)
        self._communicator = self.group.communicator()


def takes_plugin(library: Library, options: EngineOptions) -> bool:
    """TensorRT for RTX has no plugins, and ours does not read an int8 KV cache."""
    has_tools = library.name == DATA_CENTRE and util.find_spec("triton") is not None
    return has_tools and not options.variant.int8_cache


def _specs(model: Model, choice: BackendChoice, options: EngineOptions) -> list[PlanSpec]:
    """Returns the spec of each rank."""
    size = options.tensor_parallel_size
    parts = [Shard(model, rank, size) for rank in range(size)] if size > 1 else [model]
    return [plan_spec_for(options, part, choice.gpus[0], kernels=choice.kernels) for part in parts]
