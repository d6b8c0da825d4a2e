"""Captures forward passes as CUDA graphs, and replays them."""

import logging
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.cuda.packing import MAX_CAPTURED_ROWS
from mercury_engines.backends.kv_cache import ALIGNMENT, aligned_zeros
from mercury_engines.tensors import pinned_for

logger = logging.getLogger(__name__)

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
    arrays: Mapping[str, NDArray[np.int64]]
    """Inputs on the host, already padded. They are uploaded in one copy."""
    tensors: Mapping[str, Tensor]  # Inputs without padding, `[real_rows, ...]`.
    outputs: Mapping[str, int]  # The width of each output.
    capacity: int = 0
    """The greatest length of the last array, if its length varies between calls with one key."""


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
    starts: list[int]  # The offset of each array within `arrays`.


class _Captured(NamedTuple):
    """A CUDA graph with all the memory that it points at, which no later call may free."""

    graph: torch.cuda.CUDAGraph
    binding: _Binding
    launch: Launch


class GraphRunner:
    """Runs calls over fixed buffers on a stream of its own, and captures the shapes that recur."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype
        self.stream = torch.cuda.Stream(device)
        self._buffers: dict[str, Tensor] = {}
        self._graphs: OrderedDict[Hashable, _Captured] = OrderedDict()
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._run_counts: Counter[Hashable] = Counter()
        self._failed: set[Hashable] = set()
        self.counts = GraphCounts()

    @torch.inference_mode()
    def run(self, call: GraphCall, real_rows: int, prepare: Prepare) -> list[Tensor]:
        """Returns each output, `[real_rows, width]`, as a copy that later calls do not overwrite."""
        key = (call.graph, call.key)
        if captured := self._graphs.get(key):
            _fill(binding := captured.binding, call)
            captured.graph.replay()
            self._graphs.move_to_end(key)
            self.counts.replays += 1
        else:
            self._run_counts[key] += 1
            is_common = self._run_counts[key] >= RUNS_BEFORE_CAPTURE
            capture = is_common and call.rows <= MAX_CAPTURED_ROWS and key not in self._failed
            with self._on_stream():
                _fill(binding := self._bind(call), call)
                launch = prepare(binding.by_name, capture)
                launch()  # A capture runs nothing, and needs kernels compiled and memory allocated.
                if capture:
                    self._capture(key, binding, launch)
        return [binding.by_name[name][:real_rows].clone() for name in call.outputs]

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns an aligned buffer. All callers that use one name share it, until one needs it larger."""
        size, held = math.prod(shape) * dtype.itemsize, len(self._buffers.get(name, ()))
        if held < size or not held:
            # Graphs keep outgrown buffers alive. Growing by half bounds their total to twice the largest.
            self._buffers.pop(name, None)
            grown = max(size, held * 3 // 2)
            self._buffers[name] = aligned_zeros((grown,), torch.uint8, self.device)
        return self._buffers[name][:size].view(dtype).view(*shape)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Switches to our stream. Each stream waits for the other, so the allocator can safely reuse memory."""
        outer = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            outer.wait_stream(self.stream)

    def _bind(self, call: GraphCall) -> _Binding:
        step = ALIGNMENT // 8
        sizes = (-(-array.size // step) * step for array in call.arrays.values())
        *starts, end = accumulate(sizes, initial=0)
        size = max(end, starts[-1] + call.capacity) if starts else 0
        arrays = self.buffer("arrays", (size,), torch.int64)
        by_name = {
            name: arrays[start : start + array.size].view(array.shape)
            for start, (name, array) in zip(starts, call.arrays.items(), strict=True)
        }
        for name, tensor in call.tensors.items():
            dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
            shape = (call.rows, *tensor.shape[1:])
            by_name[name] = self.buffer(f"{call.graph}.{name}", shape, dtype)
        for name, width in call.outputs.items():
            by_name[name] = self.buffer(f"{call.graph}.{name}", (call.rows, width), self._dtype)
        return _Binding(by_name, arrays, starts)

    def _capture(self, key: Hashable, binding: _Binding, launch: Launch) -> None:
        """If the capture fails, calls with this key keep running without a graph."""
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        except Exception as error:
            logger.warning("%s runs without a CUDA graph, since its capture failed: %s", key, error)
            self._failed.add(key)
            self.counts.failures += 1
            # torch's allocator may still believe that the capture is open (pytorch#180395).
            with suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(self.device.index or 0, self._graph_memory)
            self._graph_memory = torch.cuda.graph_pool_handle()
            self.stream.synchronize()  # The eager run may still need memory that `launch` owns.
            return
        self._graphs[key] = _Captured(graph, binding, launch)
        self.counts.captures += 1
        if len(self._graphs) > _MAX_GRAPHS:
            del self._run_counts[self._graphs.popitem(last=False)[0]]


def _fill(binding: _Binding, call: GraphCall) -> None:
    """Copies the inputs in. Padding keeps the values of earlier calls, so a token id there is always valid."""
    if arrays := list(call.arrays.values()):
        host = np.zeros(binding.starts[-1] + arrays[-1].size, np.int64)
        for start, array in zip(binding.starts, arrays, strict=True):
            host[start : start + array.size] = array.ravel()
        upload = pinned_for(binding.arrays, torch.from_numpy(host))
        binding.arrays[: len(host)].copy_(upload, non_blocking=True)
    for name, tensor in call.tensors.items():
        binding.by_name[name][: len(tensor)].copy_(tensor, non_blocking=True)
