"""The torch back end on one GPU: paged attention in place, fused operations and CUDA graphs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Span
from mercury_engines.backends.cuda.graph_runner import GraphBackend, GraphCall, GraphRunner, Launch
from mercury_engines.backends.layout import conditioning_of
from mercury_engines.backends.lora import LoraBatch, adapters_of
from mercury_engines.backends.torch.attention import PassAttention
from mercury_engines.backends.torch.backend import TorchBackend
from mercury_engines.backends.torch.fused_ops import FusedOps
from mercury_engines.devices import Gpu
from mercury_engines.kernels.launch import Target
from mercury_engines.models.decoder import decode
from mercury_engines.models.denoiser import Block, denoise
from mercury_engines.models.dflash import denoise_block
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops

Network = Callable[[Ops[Tensor], Mapping[str, Tensor]], Tensor]


class CudaBackend(TorchBackend, GraphBackend):
    """Replaces `TorchBackend`'s operations with Triton kernels, and replays its passes as CUDA graphs."""

    def __init__(
        self,
        model: Model,
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        gpu: Gpu,
        *,
        attention: type[PassAttention] = PassAttention,
        cuda_graphs: bool = True,
        **kwargs: Any,
    ) -> None:
        devices = [gpu.device] * model.config.num_layers
        super().__init__(model, num_pages, page_size, dtype, devices, **kwargs)
        self._target = Target.of(gpu.device, gpu.processors, gpu.capability)
        self._operations = partial(FusedOps, self._target)
        self._attention = attention
        self._has_windows = any(kind.window for kind in model.config.attention)
        self.graph_runner = GraphRunner(gpu.device, dtype, cuda_graphs)

    def forward(self, spans: Sequence[Span]) -> Activations:
        config = self._config
        inputs = conditioning_of(spans, config.hidden_size)._asdict() if config.family.gemma else {}

        def network(ops: Ops[Tensor], bound: Mapping[str, Tensor]) -> Tensor:
            conditioning = Conditioning(*(bound[name] for name in inputs)) if inputs else None
            return decode(ops, config, bound["tokens"], conditioning)

        outputs = {"result": config.hidden_size, "kv": config.cache_width}
        return Activations(*self._run("decoder", network, spans, inputs, outputs))

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        def network(ops: Ops[Tensor], bound: Mapping[str, Tensor]) -> Tensor:
            assert self._denoiser is not None
            bound_block = Block(*(bound[name] for name in Block._fields))
            return denoise(ops, self._config, self._denoiser, bound_block)

        outputs = {"result": self._config.hidden_size}
        return self._run("denoiser", network, spans, block._asdict(), outputs)[0]

    def denoise_block(self, spans: Sequence[Span]) -> Tensor:
        def network(ops: Ops[Tensor], bound: Mapping[str, Tensor]) -> Tensor:
            return denoise_block(ops, self._config, self._dflash, bound["tokens"])

        outputs = {"result": self._config.hidden_size}
        return self._run("drafter", network, spans, {}, outputs, self._dflash.layers.norm_eps)[0]

    def _run(
        self,
        graph: str,
        network: Network,
        spans: Sequence[Span],
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, int],
        norm_eps: float = 0.0,
    ) -> list[Tensor]:
        adapters, owners = adapters_of(spans)
        factors = self._factors(adapters)  # A captured launch keeps them alive.

        def prepare(bound: dict[str, Tensor], capture: bool) -> Launch:
            def launch() -> None:
                attend = self._attention(self._config, self.kv_cache, self._target, bound)
                lora = LoraBatch(bound["owners"], factors) if factors else None
                bound["result"].copy_(network(self._ops_with(attend, lora, norm_eps), bound))

            return launch

        tensors = {**inputs, "owners": owners} if adapters else inputs
        call = GraphCall(
            graph, tuple(adapter.digest for adapter in adapters), 0, {}, tensors, outputs
        )
        call = self._attention.pack(call, spans, self.kv_cache.page_size, self._has_windows)
        return self.graph_runner.run(call, sum(len(span.tokens) for span in spans), prepare)
