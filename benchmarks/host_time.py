"""Times the host's share of a GPU step, without a GPU, for docs/gpu-design.md. Run it with nothing else.

python -m benchmarks.host_time
"""

import argparse
import json
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines import Sampling
from mercury_engines.backends.base import Activations, Backend, CapturableCall, Span
from mercury_engines.backends.cuda.packing import pack_ragged, padded_rows
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.memory import PAGE_SIZE
from mercury_engines.benchmark.shapes import SHAPES
from mercury_engines.drafters.base import LoadedModel
from mercury_engines.drafters.composite import CompositeDrafter
from mercury_engines.methods.factory import make_method
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import ModelSource
from mercury_engines.runtime.loop import StepLoop
from mercury_engines.runtime.overlapped_loop import OverlappedLoop
from mercury_engines.runtime.scheduler import SchedulerConfig
from mercury_engines.sample.table import CONFIDENCE, TOKEN, SampledRow
from mercury_engines.state.limits import read_limits
from mercury_engines.state.pages import PageAllocator
from mercury_engines.state.request import EngineRequest

PROMPT_TOKENS, STEPS = 256, 600
SAMPLINGS = {
    "greedy": Sampling(temperature=0, max_new_tokens=4096, quality="high"),
    "sampled": Sampling(temperature=0.7, top_p=0.9, max_new_tokens=4096, quality="high"),
}
CASES = {
    "host alone, batch 1": (1, False, False),
    "host alone, batch 64": (64, False, False),
    "simulated H100, batch 64, in turns": (64, True, False),
    "simulated H100, batch 64, with overlap": (64, True, True),
}


class OnDevice(Tensor):
    """Makes the engine take its GPU path. Each operation costs a few microseconds more, as a launch does."""

    is_cpu = False
    finishes: ClassVar[deque[float]] = deque()
    """When each pass that has not been read will be done."""

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        finish = self.finishes.popleft()
        while time.perf_counter() < finish:
            pass
        return self.as_subclass(Tensor).numpy()


class SimulatedBackend(Backend):
    """Packs its inputs as the Triton back end does, and gives random results after an assumed time."""

    def __init__(self, num_pages: int) -> None:
        self.kv_cache = KVCache([(1, 1)], num_pages, PAGE_SIZE)
        self.pass_seconds: Callable[[int], float] = lambda tokens: 0.0
        self.busy_seconds = self._finish = 0.0
        self._random = np.random.default_rng(0)
        OnDevice.finishes.clear()

    def forward(self, spans: Sequence[Span]) -> Activations:
        tokens = sum(len(span.tokens) for span in spans)
        pack_ragged(spans, padded_rows(tokens), PAGE_SIZE, has_windows=False)
        self.busy_seconds += self.pass_seconds(tokens)
        self._finish = max(self._finish, time.perf_counter()) + self.pass_seconds(tokens)
        OnDevice.finishes.append(self._finish)
        return Activations(torch.zeros(tokens, 1).as_subclass(OnDevice), torch.zeros(tokens, 2))

    def run(self, call: CapturableCall) -> Tensor:
        table = self._random.random((len(call.states), len(SampledRow._fields)), np.float32)
        table[:, TOKEN] = 10 + 1000 * table[:, TOKEN]
        table[:, CONFIDENCE] **= 0.25  # A third are above SDAR's threshold.
        return torch.from_numpy(table)


def h100_seconds(tokens: int) -> float:
    """An estimate for SDAR-8B in bf16: 15.1 GB at 3 TB/s, or 15.1 GFLOP a token at 600 TFLOPS."""
    return max(15.1e9 / 3e12, tokens * 15.1e9 / 600e12)


def measure(model: Model, batch: int, sampling: Sampling, has_gpu: bool, overlaps: bool) -> str:
    """A step is one advance of every sequence, which under overlap takes two passes."""
    backend, limits = SimulatedBackend(batch * 512), read_limits(model.source)
    allocator = PageAllocator(backend.kv_cache.num_pages, backend.kv_cache.page_size)
    loaded = LoadedModel(model, backend, allocator, limits)
    method, kind = (
        make_method("block", loaded, CompositeDrafter([])),
        OverlappedLoop if overlaps else StepLoop,
    )
    loop = kind(backend, method, limits, allocator, SchedulerConfig(batch, 2048), "")
    for index in range(batch):
        loop.add(EngineRequest(str(index), [index + 10] * PROMPT_TOKENS, sampling))
    for _ in range(batch):
        loop.step()
    if has_gpu:
        backend.pass_seconds = h100_seconds
    started, advances = time.perf_counter(), 0
    while advances < STEPS * batch:
        advances += len(loop.step())
    seconds = time.perf_counter() - started
    idle = f", GPU idle for {1 - backend.busy_seconds / seconds:.0%}" if has_gpu else ""
    return f"{1000 * seconds / STEPS:.2f} ms a step{idle}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES["sdar-8b"]))
        model = Model(ModelSource(Path(folder), dummy=True))
        for name, sampling in SAMPLINGS.items():
            for case, (batch, has_gpu, overlaps) in CASES.items():
                print(f"{name}, {case}: {measure(model, batch, sampling, has_gpu, overlaps)}")


if __name__ == "__main__":
    main()
