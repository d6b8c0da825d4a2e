"""The torch back end on one GPU: paged attention in place, fused operations and CUDA graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mercury_engines.backends.adapted import Adapted, adapters_of
from mercury_engines.backends.base import Activations, Span
from mercury_engines.backends.cuda.devices import Gpu
from mercury_engines.backends.cuda.fused_ops import FusedOps
from mercury_engines.backends.cuda.lane import Call, Lane, Launch
from mercury_engines.backends.cuda.packing import PassShape, Rotation, bucket, pack
from mercury_engines.backends.layout import conditioning_of
from mercury_engines.backends.torch_backend import TorchBackend
from mercury_engines.backends.torch_ops import Attend
from mercury_engines.kernels.attention import paged_attention
from mercury_engines.kernels.rows import rotate
from mercury_engines.models.decoder import decode
from mercury_engines.models.denoiser import Block, denoise
from mercury_engines.models.gemma import Conditioning
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops

_TABLE_KEYS = 8192  # Kernels read only the pages in use, so a wide table costs just its upload.

Network = Callable[[Ops[Tensor], Mapping[str, Tensor]], Tensor]


class CudaBackend(TorchBackend):
    _operations = FusedOps

    def __init__(
        self,
        model: Model,
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        gpu: Gpu,
        *,
        flash: bool = False,
        **options: Any,
    ) -> None:
        devices = [gpu.device] * model.config.num_layers
        super().__init__(model, num_pages, page_size, dtype, devices, **options)
        self._gpu = gpu
        self._flash = flash
        self.lane = Lane(gpu.device, dtype)

    def forward(self, spans: Sequence[Span]) -> Activations:
        config = self._config
        given = conditioning_of(spans, config.hidden_size)._asdict() if config.family.gemma else {}

        def network(ops: Ops[Tensor], bound: Mapping[str, Tensor]) -> Tensor:
            conditioning = Conditioning(*(bound[name] for name in given)) if given else None
            return decode(ops, config, bound["tokens"], conditioning)

        outputs = {"result": config.hidden_size, "kv": config.cache_width}
        return Activations(*self._run("decoder", network, spans, given, outputs))

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        def network(ops: Ops[Tensor], bound: Mapping[str, Tensor]) -> Tensor:
            assert self._denoiser is not None
            return denoise(
                ops, self._config, self._denoiser, Block(*(bound[n] for n in Block._fields))
            )

        outputs = {"result": self._config.hidden_size}
        return self._run("denoiser", network, spans, block._asdict(), outputs)[0]

    def _run(
        self,
        graph: str,
        network: Network,
        spans: Sequence[Span],
        given: Mapping[str, Tensor],
        outputs: Mapping[str, int],
    ) -> list[Tensor]:
        page_size = self.pool.page_size
        exact = PassShape.of(spans, page_size)
        shape = exact.bucketed()._replace(pages=bucket(max(exact.pages, _TABLE_KEYS // page_size)))
        single_blocks = self._flash and all(
            s.visible_until[0] == s.visible_until[-1] for s in spans
        )

        adapters, owners = adapters_of(spans)
        factors = self._factors(adapters)  # A captured launch keeps them alive.

        def prepare(bound: dict[str, Tensor], keep: bool) -> Launch:
            def launch() -> None:
                kv: list[Tensor] = []
                attend = self._paged_attention(bound, single_blocks, kv)
                adapted = Adapted(bound["owners"], factors) if factors else None
                bound["result"].copy_(network(self._ops_with(attend, adapted), bound))
                if "kv" in outputs:
                    torch.cat(kv, dim=1, out=bound["kv"])

            return launch

        call = Call(
            graph,
            (shape, single_blocks, *(adapter.digest for adapter in adapters)),
            shape.tokens,
            pack(spans, shape, page_size),
            {**given, "owners": owners} if adapters else given,
            outputs,
        )
        return self.lane.run(call, exact.tokens, prepare)

    def _paged_attention(
        self, packed: Mapping[str, Tensor], single_blocks: bool, kv: list[Tensor]
    ) -> Attend:
        kinds = self._config.attention_kinds
        rotations = [Rotation.at(packed["positions"], kind.rope) for kind in kinds]

        def attend(cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            shape, pool = self._config.attention[cache_layer], self.pool.layers[cache_layer]
            cos, sin, query_gain = rotations[kinds.index(shape)]
            q, k = (rotate(x, cos, sin, shape.head_size) for x in (q, k))
            if query_gain is not None:
                q *= query_gain.to(q.dtype)
            kv.extend((k, v))
            if self._flash:
                from mercury_engines.backends.cuda.flash import flash_attention

                return flash_attention(q, k, v, pool, packed, shape, single_blocks)
            scales = self.pool.scales[cache_layer] if self.pool.scales else None
            return paged_attention(q, k, v, pool, packed, shape, self._gpu.processors, scales)

        return attend
