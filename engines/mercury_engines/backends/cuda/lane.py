"""Runs passes on a stream of their own, over fixed buffers, replaying CUDA graphs where it can."""

import logging
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.pool import ALIGNMENT, aligned_zeros

logger = logging.getLogger(__name__)

_MOST_CAPTURED_ROWS = 2048  # Beyond this, launching is a small share of a pass.
_MOST_GRAPHS = 128
_SIGHTINGS = 2  # A shape is captured when it has run this often.

Launch = Callable[[], None]


class Call(NamedTuple):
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


Prepare = Callable[[dict[str, Tensor], bool], Launch]
"""Given all inputs and outputs by name, and whether the launch will be captured and so kept."""


@dataclass
class GraphCounts:
    captures: int = 0
    replays: int = 0
    failures: int = 0


class Lane:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype
        self.stream = torch.cuda.Stream(device)
        self._buffers: dict[str, Tensor] = {}
        # A graph is kept with its launch, which may own what the graph points at.
        self._graphs: OrderedDict[Hashable, tuple[torch.cuda.CUDAGraph, Launch]] = OrderedDict()
        self._graph_memory = torch.cuda.graph_pool_handle()
        self._sightings: Counter[Hashable] = Counter()
        self.captures = True
        self.counts = GraphCounts()

    @torch.inference_mode()
    def run(self, call: Call, real_rows: int, prepare: Prepare) -> list[Tensor]:
        """The outputs' real rows, as copies that the next call leaves alone."""
        with self._active():
            bound = self._upload(call.arrays) | {
                name: self._stage(f"{call.graph}.{name}", tensor, call.rows)
                for name, tensor in call.tensors.items()
            }
            for name, width in call.outputs.items():
                bound[name] = self.buffer(f"{call.graph}.{name}", (call.rows, width), self._dtype)
            self._launch(call, lambda keep: prepare(bound, keep))
        return [bound[name][:real_rows].clone() for name in call.outputs]

    def buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Aligned, and at the same address until a larger one is asked for by this name."""
        size = math.prod(shape) * dtype.itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            if self._buffers.pop(name, None) is not None:
                self._forget_graphs()
            self._buffers[name] = aligned_zeros((size,), torch.uint8, self.device)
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

    def _upload(self, arrays: Mapping[str, NDArray[np.int64]]) -> dict[str, Tensor]:
        if not arrays:
            return {}
        step = ALIGNMENT // 8
        *starts, end = accumulate((-(-a.size // step) * step for a in arrays.values()), initial=0)
        host, staged = np.zeros(end, np.int64), self.buffer("arrays", (end,), torch.int64)
        views = {}
        for start, (name, array) in zip(starts, arrays.items(), strict=True):
            host[start : start + array.size] = array.ravel()
            views[name] = staged[start : start + array.size].view(array.shape)
        staged.copy_(torch.from_numpy(host), non_blocking=True)
        return views

    def _stage(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        """Padding keeps earlier calls' values, so an id there is always in range."""
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        staged = self.buffer(name, (rows, *tensor.shape[1:]), dtype)
        staged[: len(tensor)].copy_(tensor, non_blocking=True)
        return staged

    def _launch(self, call: Call, prepare: Callable[[bool], Launch]) -> None:
        key = (call.graph, call.key)
        if key in self._graphs:
            self._graphs.move_to_end(key)
            self._graphs[key][0].replay()
            self.counts.replays += 1
            return
        self._sightings[key] += 1
        keep = (
            self.captures
            and self._sightings[key] >= _SIGHTINGS
            and call.rows <= _MOST_CAPTURED_ROWS
        )
        launch = prepare(keep)
        launch()  # Capturing runs nothing, and needs the first run's compiling and allocating done.
        if keep:
            self._capture(key, launch)

    def _capture(self, key: Hashable, launch: Launch) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        except Exception as error:
            logger.warning("CUDA graphs are off, since a capture failed: %s", error)
            self.captures = False
            self.counts.failures += 1
            self.stream.synchronize()  # The plain run may still need what `launch` owns.
            return
        self._graphs[key] = (graph, launch)
        self.counts.captures += 1
        if len(self._graphs) > _MOST_GRAPHS:
            del self._sightings[self._graphs.popitem(last=False)[0]]

    def _forget_graphs(self) -> None:
        self.stream.synchronize()
        self._graphs.clear()
        self._graph_memory = torch.cuda.graph_pool_handle()
