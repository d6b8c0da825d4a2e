"""Runs a model's exported graphs on the CPU with ONNX Runtime."""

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

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.layout import conditioning_of, lay_out, run_grouped
from mercury_engines.backends.lora import adapters_of
from mercury_engines.backends.mapped_files import MappedFiles
from mercury_engines.backends.onnx.format import WEIGHTS_FILE
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.model import Model
from mercury_engines.models.weights.adapters import Adapter, Factors, adaptable
from mercury_engines.options import DEFAULT_VARIANT, Variant

Arrays = Mapping[str, NDArray[Any]]

_CACHED_ADAPTER_SETS = 4  # Each forward pass of a step may use a different set of adapters.


class OnnxRuntimeBackend(Backend):
    """The portable CPU `Backend`, with one ONNX Runtime session for each graph in `folder`."""

    def __init__(
        self,
        model: Model,
        num_pages: int,
        page_size: int,
        folder: Path,
        threads: int,
        variant: Variant = DEFAULT_VARIANT,
    ) -> None:
        config = model.config
        self._config = config
        self._kinds = config.attention_kinds
        self.kv_cache = KVCache(config.layer_heads, num_pages, page_size, int8=variant.int8_cache)
        self._adaptable = adaptable(config) if variant.adapters else {}
        self._adapter_inputs = lru_cache(_CACHED_ADAPTER_SETS)(
            partial(_adapter_inputs, self._adaptable)
        )
        self._bound_adapters: tuple[Adapter, ...] | None = None
        planes = {name: plane.numpy() for name, plane in self.kv_cache.by_graph_input().items()}
        self._files = MappedFiles([folder / WEIGHTS_FILE])
        self._graphs = {path.stem: _Graph(path, threads, planes) for path in folder.glob("*.onnx")}

    @property
    def is_alive(self) -> bool:
        return self._files.seem_intact

    def require_intact(self) -> None:
        self._files.require_intact()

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
            if adapters != self._bound_adapters:
                self._graphs["decoder"].bind(self._adapter_inputs(adapters))
                self._bound_adapters = adapters
        return self._graphs["decoder"].run(inputs)

    def _layout(self, spans: Sequence[Span]) -> dict[str, NDArray[Any]]:
        arrays = lay_out(spans, self.kv_cache.page_size, self._kinds)._asdict()
        for kind, view in enumerate(arrays.pop("views")):
            fields = view._asdict().items()
            arrays |= {f"{name}.{kind}": array for name, array in fields if array is not None}
        return arrays


def _arrays(inputs: Block[Tensor] | Slot[Tensor] | Conditioning[Tensor]) -> dict[str, NDArray[Any]]:
    return {name: tensor.numpy() for name, tensor in inputs._asdict().items()}


def _adapter_inputs(shapes: Mapping[str, tuple[int, ...]], adapters: Sequence[Adapter]) -> Arrays:
    """Returns the graph inputs for these adapters. A module that none adapts gets zero factors of rank 1."""
    arrays: dict[str, Tensor] = {}
    for module, (outputs, inputs) in shapes.items():
        factors = {i: a.factors[module] for i, a in enumerate(adapters) if module in a.factors}
        factors = factors or {0: Factors(torch.zeros(1, inputs), torch.zeros(outputs, 1))}
        owners = [i for i, f in factors.items() for _ in range(len(f.down))]
        arrays |= {
            f"{module}.adapter_down": torch.cat([f.down.T for f in factors.values()], dim=1),
            f"{module}.adapter_up": torch.cat([f.up.T for f in factors.values()]),
            f"{module}.adapter_owners": torch.tensor(owners),
        }
    return {name: tensor.contiguous().numpy() for name, tensor in arrays.items()}


@cache
def _share_one_arena() -> None:
    """Lets all sessions use the same scratch memory, which works because the graphs never run at once."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # The host application has already registered an allocator.
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


class _Graph:
    """One ONNX Runtime session. The KV cache is bound once, and read in place on every run."""

    def __init__(self, path: Path, threads: int, planes: Arrays) -> None:
        _share_one_arena()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.intra_op_num_threads = threads
        # Memory patterns are cached per input shape, and our shapes rarely repeat.
        options.enable_mem_pattern = False
        # The graphs take turns on the same cores, so none may keep spinning after its run.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"]
        )
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._binding = self._session.io_binding()
        self._bound: dict[str, NDArray[Any]] = {}
        self.bind({v.name: planes[v.name] for v in self._session.get_inputs() if v.name in planes})

    def bind(self, inputs: Arrays) -> None:
        """Binds inputs for all later runs, and keeps their arrays alive."""
        self._bound |= inputs
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)

    def run(self, inputs: Arrays) -> list[Tensor]:
        contiguous = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
        for name, array in contiguous.items():
            self._binding.bind_cpu_input(name, array)
        for name in self._outputs:
            self._binding.bind_output(name)
        self._session.run_with_iobinding(self._binding)
        return [torch.from_numpy(array) for array in self._binding.copy_outputs_to_cpu()]
