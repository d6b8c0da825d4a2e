"""The reference back end: eager torch, on the CPU or spread over several devices by layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Span
from mercury_engines.backends.layout import lay_out, run_grouped
from mercury_engines.backends.pool import KVPool, gather_pages
from mercury_engines.backends.torch_ops import TorchOps, attention, rotate
from mercury_engines.models.decoder import decode
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.model import Model


class TorchBackend:
    def __init__(
        self,
        model: Model,
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        layer_devices: Sequence[torch.device],
    ) -> None:
        self._config = config = model.config
        self._denoiser = model.denoiser
        self.pool = KVPool(config.layer_heads, num_pages, page_size, dtype, layer_devices)
        self._weights: dict[str, Tensor] = {}
        for name in model.shapes:
            if name == "head.weight" and config.tied_head:
                self._weights[name] = self._weights["embed.weight"]
            else:
                layer = int(name.split(".")[1]) if name.startswith("layers.") else 0
                self._weights[name] = model.read(name).to(layer_devices[layer], dtype)

    def forward(self, spans: Sequence[Span]) -> Activations:
        return Activations(*run_grouped(spans, self._forward))

    def head(self, hidden: Tensor) -> Tensor:
        return self._ops([], []).linear("head", hidden).float()

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        assert self._denoiser is not None
        return denoise(self._ops(spans, []), self._config, self._denoiser, block)

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        assert self._denoiser is not None
        logits, correction = read_out(self._ops([], []), self._denoiser, slot)
        return logits.float(), correction.float()

    def _forward(self, spans: Sequence[Span]) -> Activations:
        kv: list[Tensor] = []
        tokens = torch.tensor([token for span in spans for token in span.tokens])
        hidden = decode(self._ops(spans, kv), self._config, tokens)
        return Activations(hidden, torch.cat([part.to(hidden.device) for part in kv], dim=1))

    def _ops(self, spans: Sequence[Span], kv: list[Tensor]) -> TorchOps:
        """Operations whose attention serves `spans` and adds each layer's new rows to `kv`."""
        config = self._config
        layout = lay_out(spans, self.pool.page_size, config.rope) if spans else ()

        def attend(cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cos, sin, pad, unpad, pages, mask = (torch.from_numpy(a).to(q.device) for a in layout)
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            kv.extend((k, v))
            keys, values = (
                torch.cat([gather_pages(plane, pages).to(q.device), new[pad]], dim=1)
                for plane, new in zip(self.pool.layers[cache_layer], (k, v), strict=True)
            )
            return attention(q[pad], keys, values, mask, config.head_size).flatten(0, 1)[unpad]

        return TorchOps(self._weights, config.norm_eps, attend)
