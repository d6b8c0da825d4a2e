"""Runs passes on a stream of their own, over fixed buffers, replaying CUDA graphs where it can."""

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

from mercury_engines.backends.cuda.packing import MOST_CAPTURED_ROWS
from mercury_engines.backends.kv_cache import ALIGNMENT, aligned_zeros

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 256
SIGHTINGS = 2
"""A shape is captured when it has run this often."""

Launch = Callable[[], None]


class GraphCall(NamedTuple):
    graph: str
    key: Hashable
    """Equal only for calls of one graph that launch the same work."""
    rows: int
    """Of each tensor and output, padding included."""
    arrays: Mapping[str, NDArray[np.int64]]
    """Inputs on the host, already padded. They go to the device in one copy."""
    tensors: Mapping[str, Tensor]
    """Inputs with a row for each real token."""
    outputs: Mapping[str, int]
    """The width of each."""
    room: int = 0
    """If the last array's length varies under one key: the most that it may be."""


Prepare = Callable[[dict[str, Tensor], bool], Launch]
"""Given all inputs and outputs by name, and whether the launch will be captured and so kept."""


@dataclass
class GraphCounts:
    captures: int = 0
    replays: int = 0
    failures: int = 0


class _Binding(NamedTuple):
    """Where a call's inputs and outputs lie on the device."""

    by_name: dict[str, Tensor]
    arrays: Tensor
    starts: list[int]
    """Of each array within `arrays`."""


class _Captured(NamedTuple):
    """A graph keeps alive all that it points at, so no later call can spoil it."""

    graph: torch.cuda.CUDAGraph
    binding: _Binding
    launch: Launch


class GraphRunner:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype
        self.stream = torch.cuda.Stream(device)
        self._buffers: dict[str, Tensor] = {}
        self._graphs: OrderedDict[Hashable, _Captured] = OrderedDict()
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._sightings: Counter[Hashable] = Counter()
        self._failed: set[Hashable] = set()
        self.counts = GraphCounts()

    @torch.inference_mode()
    def run(self, call: GraphCall, real_rows: int, prepare: Prepare) -> list[Tensor]:
        """The outputs' real rows, as copies that the next call leaves alone."""
        key = (call.graph, call.key)
        if captured := self._graphs.get(key):
            _fill(binding := captured.binding, call)
            captured.graph.replay()
            self._graphs.move_to_end(key)
            self.counts.replays += 1
        else:
            self._sightings[key] += 1
            is_common = self._sightings[key] >= SIGHTINGS
            keep = is_common and call.rows <= MOST_CAPTURED_ROWS and key not in self._failed
            with self._active():
                _fill(binding := self._bind(call), call)
                launch = prepare(binding.by_name, keep)
                launch()  # Capturing runs nothing, and needs the compiling and allocating done.
                if keep:
                    self._capture(key, binding, launch)
        return [binding.by_name[name][:real_rows].clone() for name in call.outputs]

    def buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Aligned, and shared by all who ask for this name, until one needs it larger."""
        size, held = math.prod(shape) * dtype.itemsize, len(self._buffers.get(name, ()))
        if held < size or not held:
            # Graphs keep the smaller ones, which growing by half bounds to twice the largest.
            self._buffers.pop(name, None)
            self._buffers[name] = aligned_zeros(
                (max(size, held * 3 // 2),), torch.uint8, self.device
            )
        return self._buffers[name][:size].view(dtype).view(*shape)

    @contextmanager
    def _active(self) -> Iterator[None]:
        """Each stream waits for the other, which also keeps the allocator's reuse of memory safe."""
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
        size = max(end, starts[-1] + call.room) if starts else 0
        arrays = self.buffer("arrays", (size,), torch.int64)
        by_name = {
            name: arrays[start : start + array.size].view(array.shape)
            for start, (name, array) in zip(starts, call.arrays.items(), strict=True)
        }
        for name, tensor in call.tensors.items():
            dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
            by_name[name] = self.buffer(
                f"{call.graph}.{name}", (call.rows, *tensor.shape[1:]), dtype
            )
        for name, width in call.outputs.items():
            by_name[name] = self.buffer(f"{call.graph}.{name}", (call.rows, width), self._dtype)
        return _Binding(by_name, arrays, starts)

    def _capture(self, key: Hashable, binding: _Binding, launch: Launch) -> None:
        """A shape whose capture fails goes on without a graph."""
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
            self.stream.synchronize()  # The plain run may still need what `launch` owns.
            return
        self._graphs[key] = _Captured(graph, binding, launch)
        self.counts.captures += 1
        if len(self._graphs) > _MOST_GRAPHS:
            del self._sightings[self._graphs.popitem(last=False)[0]]


def _fill(binding: _Binding, call: GraphCall) -> None:
    """A tensor's padding keeps earlier calls' values, so an id there is always in range."""
    if arrays := list(call.arrays.values()):
        host = np.zeros(binding.starts[-1] + arrays[-1].size, np.int64)
        for start, array in zip(binding.starts, arrays, strict=True):
            host[start : start + array.size] = array.ravel()
        binding.arrays[: len(host)].copy_(torch.from_numpy(host), non_blocking=True)
    for name, tensor in call.tensors.items():
        binding.by_name[name][: len(tensor)].copy_(tensor, non_blocking=True)
