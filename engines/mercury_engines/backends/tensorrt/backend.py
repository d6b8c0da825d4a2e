"""The TensorRT back end, which runs compiled plans over the same paged KV cache as the others."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Span
from mercury_engines.backends.cuda.graph_runner import (
    GraphBackend,
    GraphCall,
    GraphRunner,
    Launch,
    Prepare,
)
from mercury_engines.backends.cuda.packing import (
    PassShape,
    Rotation,
    bucket,
    pack,
    pack_ragged,
    padded_rows,
)
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS, PAGE_SIZE, activation_dtype
from mercury_engines.backends.tensorrt.plans import PlanSpec
from mercury_engines.backends.tensorrt.plugin import MAX_SPANS, workspace
from mercury_engines.backends.tensorrt.ranges import split_into_passes
from mercury_engines.backends.tensorrt.runner import PlanRunner
from mercury_engines.devices import Gpu
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.tensors import to_device_of


class TensorRtBackend(GraphBackend):
    """Splits each call into passes that fit the plans' optimisation profiles, and runs them as CUDA graphs."""

    def __init__(
        self,
        spec: PlanSpec,
        folder: Path,
        gpu: Gpu,
        count_pages: Callable[[], int],
        cuda_graphs: bool,
        communicator: Callable[[], object] | None = None,
    ) -> None:
        """`count_pages` sizes the KV cache. It is called once the plans and their scratch memory are loaded."""
        self._config = config = spec.model.config
        self._vocab_size = spec.model.shapes["head.weight"][0]
        self._denoiser = spec.model.denoiser
        self._dtype = activation_dtype(spec.precision, on_gpu=True)
        self._profiles = {graph: spec.ranges.profiles(graph) for graph in spec.graphs}
        self.graph_runner = GraphRunner(gpu.device, self._dtype, cuda_graphs)
        self.runner = PlanRunner(spec.library, folder, spec.graphs, self.graph_runner, communicator)
        num_pages = min(count_pages(), spec.ranges.pool_rows // config.attention[0].num_kv_heads)
        devices = [gpu.device] * config.num_layers
        self.kv_cache = KVCache(
            config.layer_heads, num_pages, PAGE_SIZE, self._dtype, devices, spec.variant.int8_cache
        )
        self._planes = self.kv_cache.by_graph_input()

    def forward(self, spans: Sequence[Span]) -> Activations:
        outputs = {"hidden": self._config.hidden_size, "kv": self._config.cache_width}
        return Activations(*self._run_spans("decoder", spans, {}, outputs))

    def head(self, hidden: Tensor) -> Tensor:
        return self._run_rows("head", {"hidden": hidden}, {"logits": self._vocab_size})[0]

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        outputs = {"state": self._config.hidden_size}
        return self._run_spans("denoiser", spans, block._asdict(), outputs)[0]

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        assert self._denoiser is not None
        outputs = {"logits": self._denoiser.vocab_size + 1, "correction": 1}
        logits, correction = self._run_rows("readout", slot._asdict(), outputs)
        return logits, correction

    def _run_rows(
        self, graph: str, inputs: Mapping[str, Tensor], outputs: Mapping[str, int]
    ) -> list[Tensor]:
        results = []
        chunks = (tensor.split(DEVICE_LOGIT_ROWS) for tensor in inputs.values())
        for parts in zip(*chunks, strict=True):
            rows = bucket(len(parts[0]))
            call = GraphCall(graph, rows, rows, {}, dict(zip(inputs, parts, strict=True)), outputs)
            prepare = partial(self.runner.bind, graph, 0)
            results.append(self.graph_runner.run(call, len(parts[0]), prepare))
        return [joined.float() for joined in _joined(results)]

    def _run_spans(
        self,
        graph: str,
        spans: Sequence[Span],
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, int],
    ) -> list[Tensor]:
        firsts = list(accumulate((len(span.tokens) for span in spans), initial=0))
        results, order = [], []
        for profile, shape, indices in split_into_passes(spans, self._profiles[graph]):
            rows = [row for index in indices for row in range(firsts[index], firsts[index + 1])]
            tensors = {name: tensor[to_device_of(tensor, rows)] for name, tensor in inputs.items()}
            own = [spans[index] for index in indices]
            call, prepare = self._call(
                GraphCall(graph, (), 0, {}, tensors, outputs), own, profile, shape
            )
            results.append(self.graph_runner.run(call, len(rows), prepare))
            order += rows
        if len(results) == 1:
            return results[0]
        places = torch.tensor(order).argsort()
        return [joined[to_device_of(joined, places)] for joined in _joined(results)]

    def _call(
        self, call: GraphCall, spans: Sequence[Span], profile: int, shape: PassShape
    ) -> tuple[GraphCall, Prepare]:
        """Completes the call of one pass with its spans."""
        arrays = pack(spans, shape, PAGE_SIZE)
        prepare = partial(self._prepare, call.graph, profile, shape)
        return call._replace(key=(profile, shape), rows=shape.tokens, arrays=arrays), prepare

    def _bind(self, graph: str, profile: int, bound: dict[str, Tensor], capture: bool) -> Launch:
        """Binds the KV cache too. The launch computes the rotary embedding, and then runs the plan."""
        rope, positions = self._config.attention[0].rope, bound["positions"]
        widths = (len(rope.frequencies), len(rope.frequencies), 1)
        buffers = {
            f"{name}.0": self.graph_runner.buffer(name, (len(positions), width), self._dtype)
            for name, width in zip(Rotation._fields, widths, strict=True)
        }
        enqueue = self.runner.bind(graph, profile, bound | self._planes | buffers, capture)

        def launch() -> None:
            for buffer, values in zip(buffers.values(), Rotation.at(positions, rope), strict=True):
                if values is not None:
                    buffer.copy_(values)
            enqueue()

        return launch

    def _prepare(
        self, graph: str, profile: int, shape: PassShape, bound: dict[str, Tensor], capture: bool
    ) -> Launch:
        """The mask and the rotary embedding are large, so the device computes them from the lengths."""
        num_slots = shape.pages * PAGE_SIZE
        mask_shape = (shape.spans, 1, shape.queries, num_slots + shape.queries)
        mask = self.graph_runner.buffer("mask", mask_shape, torch.bool)
        run_plan = self._bind(graph, profile, bound | {"mask.0": mask}, capture)

        def launch() -> None:
            cached, until = bound["cached"][:, None, None], bound["until"][bound["pad"]][..., None]
            slots, own = (torch.arange(n, device=mask.device) for n in (num_slots, shape.queries))
            mask[:, 0, :, :num_slots] = slots < torch.minimum(cached, until)
            mask[:, 0, :, num_slots:] = cached + own < until
            run_plan()

        return launch


class PluginBackend(TensorRtBackend):
    """Runs plans whose attention is our plugin. A graph then depends only on the number of tokens."""

    def _call(
        self, call: GraphCall, spans: Sequence[Span], profile: int, shape: PassShape
    ) -> tuple[GraphCall, Prepare]:
        largest = self._profiles[call.graph][profile]
        rows = min(padded_rows(sum(len(span.tokens) for span in spans)), largest.tokens)
        arrays = pack_ragged(spans, rows, PAGE_SIZE, False, MAX_SPANS)
        listed = MAX_SPANS * largest.pages

        def prepare(bound: dict[str, Tensor], capture: bool) -> Launch:
            scratch = {
                name: self.graph_runner.buffer(name, size, dtype)
                for name, (dtype, size) in workspace(self._config.attention[0]).items()
            }
            # Only the pages in use are uploaded, but the plan is always shown the whole buffer.
            table = {"page_table": bound["page_table"].as_strided((listed,), (1,))}
            return self._bind(call.graph, profile, bound | scratch | table, capture)

        capacity = listed * arrays["page_table"].itemsize
        return call._replace(key=rows, rows=rows, arrays=arrays, capacity=capacity), prepare


def backend_for(spec: PlanSpec) -> type[TensorRtBackend]:
    return PluginBackend if spec.has_plugin else TensorRtBackend


def _joined(results: Sequence[list[Tensor]]) -> list[Tensor]:
    return results[0] if len(results) == 1 else [torch.cat(p) for p in zip(*results, strict=True)]
