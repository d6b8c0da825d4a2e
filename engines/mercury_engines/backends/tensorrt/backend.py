"""The TensorRT back end: compiled plans over the same pool as every other."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.cuda.graph_runner import GraphCall, GraphRunner, Launch
from mercury_engines.backends.cuda.packing import PassShape, Rotation, bucket, pack
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.memory import DEVICE_LOGIT_ROWS, PAGE_SIZE, float_type
from mercury_engines.backends.tensorrt.plans import PlanSpec
from mercury_engines.backends.tensorrt.ranges import assign
from mercury_engines.backends.tensorrt.runner import PlanRunner
from mercury_engines.devices import Gpu
from mercury_engines.errors import MercuryError
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.tensors import beside


class TensorRtBackend(Backend):
    def __init__(
        self, spec: PlanSpec, folder: Path, gpu: Gpu, count_pages: Callable[[], int]
    ) -> None:
        """`count_pages` is called once the plans and their scratch have taken their memory."""
        self._config = config = spec.model.config
        self._denoiser = spec.model.denoiser
        self._dtype = float_type(spec.precision, on_gpu=True)
        self._profiles = {graph: spec.ranges.profiles(graph) for graph in spec.graphs}
        self.graph_runner = GraphRunner(gpu.device, self._dtype)
        self._runner = PlanRunner(spec.library, folder, spec.graphs, self.graph_runner)
        num_pages = min(count_pages(), spec.ranges.pool_rows // config.attention[0].num_kv_heads)
        devices = [gpu.device] * config.num_layers
        self.kv_cache = KVCache(
            config.layer_heads,
            num_pages,
            PAGE_SIZE,
            self._dtype,
            devices,
            spec.variant.int8_cache,
        )
        self._planes = self.kv_cache.by_graph_input()

    def forward(self, spans: Sequence[Span]) -> Activations:
        outputs = {"hidden": self._config.hidden_size, "kv": self._config.cache_width}
        return Activations(*self._over_spans("decoder", spans, {}, outputs))

    def head(self, hidden: Tensor) -> Tensor:
        return self._over_rows("head", {"hidden": hidden}, {"logits": self._config.vocab_size})[0]

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        raise MercuryError("TensorRT cannot run a model that conditions on itself")

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        return self._over_spans(
            "denoiser", spans, block._asdict(), {"state": self._config.hidden_size}
        )[0]

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        assert self._denoiser is not None
        outputs = {"logits": self._denoiser.vocab_size + 1, "correction": 1}
        logits, correction = self._over_rows("readout", slot._asdict(), outputs)
        return logits, correction

    def _over_rows(
        self, graph: str, given: Mapping[str, Tensor], outputs: Mapping[str, int]
    ) -> list[Tensor]:
        results = []
        for parts in zip(
            *(tensor.split(DEVICE_LOGIT_ROWS) for tensor in given.values()), strict=True
        ):
            rows = bucket(len(parts[0]))
            call = GraphCall(graph, rows, rows, {}, dict(zip(given, parts, strict=True)), outputs)
            results.append(
                self.graph_runner.run(call, len(parts[0]), partial(self._runner.bind, graph, 0))
            )
        return [joined.float() for joined in _joined(results)]

    def _over_spans(
        self,
        graph: str,
        spans: Sequence[Span],
        given: Mapping[str, Tensor],
        outputs: Mapping[str, int],
    ) -> list[Tensor]:
        firsts = list(accumulate((len(span.tokens) for span in spans), initial=0))
        results, order = [], []
        for profile, shape, indices in assign(spans, self._profiles[graph]):
            rows = [row for index in indices for row in range(firsts[index], firsts[index + 1])]
            arrays = pack([spans[index] for index in indices], shape, PAGE_SIZE)
            tensors = {name: tensor[beside(tensor, rows)] for name, tensor in given.items()}
            call = GraphCall(graph, (profile, shape), shape.tokens, arrays, tensors, outputs)
            results.append(
                self.graph_runner.run(
                    call, len(rows), partial(self._prepare, graph, profile, shape)
                )
            )
            order += rows
        if len(results) == 1:
            return results[0]
        places = torch.tensor(order).argsort()
        return [joined[beside(joined, places)] for joined in _joined(results)]

    def _prepare(
        self, graph: str, profile: int, shape: PassShape, bound: dict[str, Tensor], keep: bool
    ) -> Launch:
        """The mask and the rotations are large, so the device makes them and the host sends only lengths."""
        rope, graph_runner = self._config.attention[0].rope, self.graph_runner
        num_slots = shape.pages * PAGE_SIZE
        mask = graph_runner.buffer(
            "mask", (shape.spans, 1, shape.queries, num_slots + shape.queries), torch.bool
        )
        widths = (len(rope.frequencies), len(rope.frequencies), 1)
        rotation = {
            f"{name}.0": graph_runner.buffer(name, (shape.tokens, width), self._dtype)
            for name, width in zip(Rotation._fields, widths, strict=True)
        }
        enqueue = self._runner.bind(
            graph, profile, bound | self._planes | rotation | {"mask.0": mask}, keep
        )

        def launch() -> None:
            for buffer, values in zip(
                rotation.values(), Rotation.at(bound["positions"], rope), strict=True
            ):
                if values is not None:
                    buffer.copy_(values)
            cached, until = bound["cached"][:, None, None], bound["until"][bound["pad"]][..., None]
            slots, own = (
                torch.arange(n, device=graph_runner.device) for n in (num_slots, shape.queries)
            )
            mask[:, 0, :, :num_slots] = slots < torch.minimum(cached, until)
            mask[:, 0, :, num_slots:] = cached + own < until
            enqueue()

        return launch


def _joined(results: Sequence[list[Tensor]]) -> list[Tensor]:
    return results[0] if len(results) == 1 else [torch.cat(p) for p in zip(*results, strict=True)]
