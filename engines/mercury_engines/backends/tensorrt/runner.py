"""Loads plans and enqueues them. Torch allocates all the memory that they use, scratch included."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mercury_engines.backends.cuda.graph_runner import GraphRunner, Launch
from mercury_engines.backends.tensorrt.library import Library


class PlanRunner:
    """Holds a TensorRT engine for each graph, and the execution contexts that run them."""

    def __init__(
        self,
        library: Library,
        folder: Path,
        graphs: Sequence[str],
        graph_runner: GraphRunner,
        communicator: Callable[[], object] | None,
    ) -> None:
        """For a tensor-parallel rank, `communicator` returns NCCL's. It is not called before the first pass."""
        self._library = library
        self._check = library.check
        self._stream = graph_runner.stream.cuda_stream
        self._runtime = self._check(library.api.Runtime(library.logger), "start")
        self._engines = {graph: self._load(folder / f"{graph}.plan") for graph in graphs}
        # The plans take turns on one stream, so they can share their scratch.
        size = max(1, *(engine.device_memory_size_v2 for engine in self._engines.values()))
        self._scratch = graph_runner.buffer("scratch", (size,), torch.uint8)
        self._communicator = communicator
        self._shared: dict[tuple[str, int], Any] = {}

    def bind(
        self, graph: str, profile: int, tensors: Mapping[str, Tensor], capture: bool
    ) -> Launch:
        """Binds tensors by name. A captured launch gets its own context, as new shapes would corrupt it."""
        engine, check = self._engines[graph], self._check
        if not capture and (graph, profile) not in self._shared:
            self._shared[graph, profile] = self._context(graph, profile)
        context = self._context(graph, profile) if capture else self._shared[graph, profile]

        names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        input_mode = self._library.api.TensorIOMode.INPUT
        inputs = [name for name in names if engine.get_tensor_mode(name) == input_mode]
        for name in inputs:
            shape = tuple(tensors[name].shape)
            check(context.set_input_shape(name, shape), f"shape the {graph}'s {name} as {shape}")
        for name in set(names) - set(inputs):  # A misshapen output could overrun its buffer.
            agrees = tuple(context.get_tensor_shape(name)) == tuple(tensors[name].shape)
            check(agrees, f"fit the {graph}'s {name} into its buffer")
        for name in names:
            address = tensors[name].data_ptr()
            check(context.set_tensor_address(name, address), f"bind the {graph}'s {name}")

        def launch() -> None:
            check(context.execute_async_v3(self._stream), f"run the {graph}")

        return launch

    def _load(self, path: Path) -> Any:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as plan:
            return self._check(self._runtime.deserialize_cuda_engine(plan), f"load {path}")

    def _context(self, graph: str, profile: int) -> Any:
        strategy = self._library.api.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._check(
            self._engines[graph].create_execution_context(strategy), "make a context"
        )
        is_selected = context.set_optimization_profile_async(profile, self._stream)
        self._check(is_selected, "select a profile")
        if self._communicator and graph != "head":
            self._check(
                context.set_communicator(self._communicator()), "take the NCCL communicator"
            )
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        return context
