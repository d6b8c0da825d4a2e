"""The CPU back end: ONNX Runtime over the exported graphs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor

from mercury_engines.backends.adapted import adapters_of
from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.layout import conditioning_of, lay_out, run_grouped
from mercury_engines.models.adapters import Adapter, Factors, adaptable
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.model import Model
from mercury_engines.options import USUAL, Variant

Arrays = Mapping[str, NDArray[Any]]

_STACKS = 4  # The passes of one step may each have other adapters.


class OnnxRuntimeBackend(Backend):
    def __init__(
        self,
        model: Model,
        num_pages: int,
        page_size: int,
        folder: Path,
        threads: int,
        variant: Variant = USUAL,
    ) -> None:
        config = model.config
        self._config = config
        self._kinds = config.attention_kinds
        self.kv_cache = KVCache(config.layer_heads, num_pages, page_size, int8=variant.int8_cache)
        self._adaptable = adaptable(config) if variant.adapters else {}
        self._stacked = lru_cache(_STACKS)(partial(_stacked, self._adaptable))
        self._bound: tuple[Adapter, ...] | None = None
        planes = {name: plane.numpy() for name, plane in self.kv_cache.by_graph_input().items()}
        self._graphs = {path.stem: _Graph(path, threads, planes) for path in folder.glob("*.onnx")}

    def forward(self, spans: Sequence[Span]) -> Activations:
        return Activations(*run_grouped(spans, self._forward))

    def head(self, hidden: Tensor) -> Tensor:
        return self._graphs["head"].run({"hidden": hidden.numpy()})[0]

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        return self._graphs["embedding"].run({"probabilities": probabilities.numpy()})[0]

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        return self._graphs["denoiser"].run(self._layout(spans) | _arrays(block))[0]

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        logits, correction = self._graphs["readout"].run(_arrays(slot))
        return logits, correction

    def _forward(self, spans: Sequence[Span]) -> list[Tensor]:
        tokens = np.array([token for span in spans for token in span.tokens], np.int64)
        inputs = self._layout(spans) | {"tokens": tokens}
        if self._config.family.gemma:
            inputs |= _arrays(conditioning_of(spans, self._config.hidden_size))
        if self._adaptable:
            adapters, owners = adapters_of(spans)
            inputs["owners"] = owners.numpy()
            if adapters != self._bound:
                self._graphs["decoder"].keep(self._stacked(adapters))
                self._bound = adapters
        return self._graphs["decoder"].run(inputs)

    def _layout(self, spans: Sequence[Span]) -> dict[str, NDArray[Any]]:
        arrays = lay_out(spans, self.kv_cache.page_size, self._kinds)._asdict()
        for kind, view in enumerate(arrays.pop("views")):
            arrays |= {
                f"{name}.{kind}": array
                for name, array in view._asdict().items()
                if array is not None
            }
        return arrays


def _arrays(inputs: Block[Tensor] | Slot[Tensor] | Conditioning[Tensor]) -> dict[str, NDArray[Any]]:
    return {name: tensor.numpy() for name, tensor in inputs._asdict().items()}


def _stacked(shapes: Mapping[str, tuple[int, ...]], adapters: Sequence[Adapter]) -> Arrays:
    """The graph's inputs for these adapters. A module that none has gets one rank of zeros."""
    arrays: dict[str, Tensor] = {}
    for module, (outputs, inputs) in shapes.items():
        held = {i: a.factors[module] for i, a in enumerate(adapters) if module in a.factors}
        held = held or {0: Factors(torch.zeros(1, inputs), torch.zeros(outputs, 1))}
        arrays |= {
            f"{module}.adapter_down": torch.cat([f.down.T for f in held.values()], dim=1),
            f"{module}.adapter_up": torch.cat([f.up.T for f in held.values()]),
            f"{module}.adapter_owners": torch.tensor(
                [i for i, f in held.items() for _ in range(len(f.down))]
            ),
        }
    return {name: tensor.contiguous().numpy() for name, tensor in arrays.items()}


@cache
def _share_one_arena() -> None:
    """The graphs never run at once, so they can take turns with the same scratch memory."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # The program around us has registered its own.
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


class _Graph:
    """One session. The pool is bound once, and read in place on every run."""

    def __init__(self, path: Path, threads: int, planes: Arrays) -> None:
        _share_one_arena()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = (
            False  # Patterns are kept per input shape, and ours rarely repeat.
        )
        # The graphs take turns on the same cores, so none may keep spinning after its run.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"]
        )
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._binding = self._session.io_binding()
        self._kept: dict[str, NDArray[Any]] = {}
        self.keep({v.name: planes[v.name] for v in self._session.get_inputs() if v.name in planes})

    def keep(self, inputs: Arrays) -> None:
        """Bind inputs for all the runs to come."""
        self._kept |= inputs
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)

    def run(self, inputs: Arrays) -> list[Tensor]:
        held = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
        for name, array in held.items():
            self._binding.bind_cpu_input(name, array)
        for name in self._outputs:
            self._binding.bind_output(name)
        self._session.run_with_iobinding(self._binding)
        return [torch.from_numpy(array) for array in self._binding.copy_outputs_to_cpu()]
