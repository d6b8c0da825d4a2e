"""Captures forward passes, sampling and drafts as CUDA graphs, and replays them."""

import logging
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.base import Backend, CapturableCall
from mercury_engines.backends.cuda.packing import MAX_CAPTURED_ROWS, bucket
from mercury_engines.backends.kv_cache import ALIGNMENT, aligned_zeros
from mercury_engines.tensors import HostArrays, pinned_for

logger = logging.getLogger(__name__)

# The limit is for each network, so that the many shapes of sampling cannot evict forward passes.
_MAX_GRAPHS = 256
RUNS_BEFORE_CAPTURE = 2
"""A shape is captured once it has run this many times."""

Launch = Callable[[], None]


class GraphCall(NamedTuple):
    """The inputs and outputs of one run of a network, such as the decoder, which `graph` names."""

    graph: str
    key: Hashable
    """Two calls of one network may have equal keys only if they launch the same work."""
    rows: int  # Of each tensor and output, padding included.
    arrays: HostArrays
    """Inputs on the host, already padded. They are uploaded in one copy."""
    tensors: Mapping[str, Tensor]  # Inputs without padding, `[real_rows, ...]`.
    outputs: Mapping[str, int]  # The width of each output.
    capacity: int = 0
    """The most bytes of the last array, if its length varies between calls with one key."""


Prepare = Callable[[dict[str, Tensor], bool], Launch]
"""Makes a launch, given all inputs and outputs by name and whether it will be captured, and so kept."""


@dataclass
class GraphCounts:
    """How often graphs were captured and replayed, and how often a capture failed."""

    captures: int = 0
    replays: int = 0
    failures: int = 0


class _Binding(NamedTuple):
    """Where a call's inputs and outputs lie on the device."""

    by_name: dict[str, Tensor]
    arrays: Tensor
    starts: list[int]  # The offset in bytes of each array within `arrays`.


class _Captured(NamedTuple):
    """A CUDA graph with all the memory that it points at, which no later call may free."""

    graph: torch.cuda.CUDAGraph
    binding: _Binding
    launch: Launch


class GraphRunner:
    """Runs calls over fixed buffers on a stream of its own, and captures the shapes that recur."""

    def __init__(self, device: torch.device, dtype: torch.dtype, cuda_graphs: bool = True) -> None:
        self.device = device
        self._cuda_graphs = cuda_graphs
        self._dtype = dtype
        self.stream = torch.cuda.Stream(device)
        self._buffers: dict[str, Tensor] = {}
        self._graphs: dict[str, OrderedDict[Hashable, _Captured]] = defaultdict(OrderedDict)
        self._nested: dict[Hashable, tuple[_Binding, Launch]] = {}
        self._is_launching = False
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._run_counts: Counter[Hashable] = Counter()
        self._failed: set[Hashable] = set()
        self.counts = GraphCounts()

    @torch.inference_mode()
    def run(self, call: GraphCall, real_rows: int, prepare: Prepare) -> list[Tensor]:
        """Returns each output, `[real_rows, width]`, as a copy that later calls do not overwrite."""
        bound = self._run_nested(call, prepare) if self._is_launching else self._run(call, prepare)
        return [bound[name][:real_rows].clone() for name in call.outputs]

    @torch.inference_mode()
    def run_capturable(self, capturable: CapturableCall) -> Tensor:
        function, constants, states, given = capturable
        arrays = {name: _with_last_row_repeated(array) for name, array in given.items()}
        shapes = tuple((name, array.shape) for name, array in arrays.items())
        rows = bucket(len(states))

        def prepare(bound: dict[str, Tensor], capture: bool) -> Launch:
            def launch() -> None:
                bound["result"] = function(*constants, bound["states"], bound)

            return launch

        key = (function, constants, rows, states.shape[1:], shapes)
        call = GraphCall(function.__name__, key, rows, arrays, {"states": states}, {})
        return self._run(call, prepare)["result"][: len(states)].clone()

    def drop_graphs(self) -> None:
        self._graphs.clear()
        self._nested.clear()

    def buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns an aligned buffer. All callers that use one name share it, until one needs it larger."""
        size, held = math.prod(shape) * dtype.itemsize, len(self._buffers.get(name, ()))
        if held < size or not held:
            # Graphs keep outgrown buffers alive. Growing by half bounds their total to twice the largest.
            self._buffers.pop(name, None)
            grown = max(size, held * 3 // 2)
            self._buffers[name] = aligned_zeros((grown,), torch.uint8, self.device)
        return self._buffers[name][:size].view(dtype).view(*shape)

    def _run(self, call: GraphCall, prepare: Prepare) -> Mapping[str, Tensor]:
        """Returns the call's tensors by name. They are valid until the next call."""
        graphs, key = self._graphs[call.graph], (call.graph, call.key)
        if captured := graphs.get(key):
            _fill(captured.binding, call)
            captured.graph.replay()
            graphs.move_to_end(key)
            self.counts.replays += 1
            return captured.binding.by_name
        self._run_counts[key] += 1
        is_common = self._cuda_graphs and self._run_counts[key] >= RUNS_BEFORE_CAPTURE
        capture = is_common and call.rows <= MAX_CAPTURED_ROWS and key not in self._failed
        with self._launching():
            _fill(binding := self._bind(call), call)
            launch = prepare(binding.by_name, capture)
            launch()  # A capture runs nothing, and needs kernels compiled and memory allocated.
            computed = dict(binding.by_name)
            if capture and (graph := self._capture(call, launch)):
                graphs[key] = _Captured(graph, binding, launch)
        if len(graphs) > _MAX_GRAPHS:
            del self._run_counts[graphs.popitem(last=False)[0]]
        return computed

    def _run_nested(self, call: GraphCall, prepare: Prepare) -> Mapping[str, Tensor]:
        """Makes a call part of the running `CapturableCall`. All graphs that hold it share one launch."""
        assert not call.arrays, "a graph would replay this upload with stale values"
        if (key := (call.graph, call.key)) not in self._nested:
            binding = self._bind(call)
            self._nested[key] = binding, prepare(binding.by_name, True)
        binding, launch = self._nested[key]
        _fill(binding, call)
        launch()
        return binding.by_name

    @contextmanager
    def _launching(self) -> Iterator[None]:
        """Switches to our stream. Each stream waits for the other, so the allocator can safely reuse memory."""
        outer = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(outer)
        self._is_launching = True
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self._is_launching = False
            outer.wait_stream(self.stream)

    def _bind(self, call: GraphCall) -> _Binding:
        sizes = [array.nbytes for array in call.arrays.values()]
        *starts, end = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        size = max(end, starts[-1] + call.capacity) if starts else 0
        arrays = self.buffer("arrays", (size,), torch.uint8)
        by_name = {
            name: arrays[start:][: array.nbytes]
            .view(getattr(torch, array.dtype.name))
            .view(array.shape)
            for start, (name, array) in zip(starts, call.arrays.items(), strict=True)
        }
        for name, tensor in call.tensors.items():
            dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
            shape = (call.rows, *tensor.shape[1:])
            by_name[name] = self.buffer(f"{call.graph}.{name}", shape, dtype)
        for name, width in call.outputs.items():
            by_name[name] = self.buffer(f"{call.graph}.{name}", (call.rows, width), self._dtype)
        return _Binding(by_name, arrays, starts)

    def _capture(self, call: GraphCall, launch: Launch) -> torch.cuda.CUDAGraph | None:
        """If the capture fails, calls with this key keep running without a graph."""
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        except Exception as error:
            message = "%s runs without a CUDA graph on %d rows, since its capture failed: %s"
            logger.warning(message, call.graph, call.rows, error)
            self._failed.add((call.graph, call.key))
            self.counts.failures += 1
            # torch's allocator may still believe that the capture is open (pytorch#180395).
            with suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(self.device.index or 0, self._graph_memory)
            self._graph_memory = torch.cuda.graph_pool_handle()
            self.stream.synchronize()  # The eager run may still need memory that `launch` owns.
            return None
        self.counts.captures += 1
        return graph


class GraphBackend(Backend):
    """A back end that replays its calls as CUDA graphs."""

    graph_runner: GraphRunner

    @property
    def graph_failures(self) -> int:
        return self.graph_runner.counts.failures

    def close(self) -> None:
        self.graph_runner.drop_graphs()

    def run(self, call: CapturableCall) -> Tensor:
        return self.graph_runner.run_capturable(call)


def _with_last_row_repeated(array: NDArray[Any]) -> NDArray[Any]:
    spare = bucket(len(array)) - len(array)
    return np.concatenate([array, array[-1:].repeat(spare, axis=0)]) if spare else array


def _fill(binding: _Binding, call: GraphCall) -> None:
    """Copies the inputs in. Padding keeps the values of earlier calls, so a token id there is always valid."""
    if arrays := list(call.arrays.values()):
        host = np.zeros(binding.starts[-1] + arrays[-1].nbytes, np.uint8)
        for start, array in zip(binding.starts, arrays, strict=True):
            host[start : start + array.nbytes] = array.ravel().view(np.uint8)
        upload = pinned_for(binding.arrays, torch.from_numpy(host))
        binding.arrays[: len(host)].copy_(upload, non_blocking=True)
    for name, tensor in call.tensors.items():
        binding.by_name[name][: len(tensor)].copy_(tensor, non_blocking=True)
