"""The reference back end: eager torch, on the CPU or spread over several devices by layer."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.layout import conditioning_of, lay_out, run_grouped
from mercury_engines.backends.pool import KVPool, gather_pages
from mercury_engines.backends.torch_ops import Attend, TorchOps, attention, rotate
from mercury_engines.models.decoder import decode, head
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops

Wrap = Callable[[Ops[Tensor]], Ops[Tensor]]


def read_weight(model: Model, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    # In bf16 a router's scores would tie, and pick other experts than it was trained to.
    return model.read(name).to(device, torch.float32 if ".router." in name else dtype)


class TorchBackend(Backend):
    _operations = TorchOps

    def __init__(
        self,
        model: Model,
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        layer_devices: Sequence[torch.device],
        *,
        weights: Mapping[str, Tensor] | None = None,
        wrap: Wrap | None = None,
    ) -> None:
        """`weights` replaces loading them all. `wrap` adds to the operations, as sharding must."""
        self._config = model.config
        self._denoiser = model.denoiser
        self._wrap = wrap
        self._weights = _load(model, dtype, layer_devices) if weights is None else weights
        self.pool = KVPool(model.config.layer_heads, num_pages, page_size, dtype, layer_devices)

    def forward(self, spans: Sequence[Span]) -> Activations:
        return Activations(*run_grouped(spans, self._forward))

    def head(self, hidden: Tensor) -> Tensor:
        return head(self._ops([], []), self._config, hidden).float()

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        table = self._weights["embed.weight"]
        return (probabilities.to(table) @ table).float()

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
        conditioning = (
            conditioning_of(spans, self._config.hidden_size) if self._config.family.gemma else None
        )
        hidden = decode(self._ops(spans, kv), self._config, tokens, conditioning)
        return Activations(hidden, torch.cat([part.to(hidden.device) for part in kv], dim=1))

    def _ops(self, spans: Sequence[Span], kv: list[Tensor]) -> Ops[Tensor]:
        """Operations whose attention serves `spans` and adds each layer's new rows to `kv`."""
        config, kinds = self._config, self._config.attention_kinds
        layout = lay_out(spans, self.pool.page_size, kinds) if spans else None

        def attend(cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            assert layout is not None
            shape = config.attention[cache_layer]
            view = layout.views[kinds.index(shape)]
            arrays = (layout.pad, layout.unpad, layout.page_table, view.cos, view.sin, view.mask)
            pad, unpad, pages, cos, sin, mask = (
                torch.from_numpy(array).to(q.device) for array in arrays
            )
            q, k = (rotate(x, cos, sin, shape.head_size) for x in (q, k))
            if view.query_gain is not None:
                q = q * torch.from_numpy(view.query_gain).to(q)
            kv.extend((k, v))
            keys, values = (
                torch.cat([gather_pages(plane, pages).to(q.device), new[pad]], dim=1)
                for plane, new in zip(self.pool.layers[cache_layer], (k, v), strict=True)
            )
            return attention(q[pad], keys, values, mask, shape).flatten(0, 1)[unpad]

        return self._ops_with(attend)

    def _ops_with(self, attend: Attend) -> Ops[Tensor]:
        ops = self._operations(self._weights, self._config.norm_eps, attend)
        return self._wrap(ops) if self._wrap else ops


def _load(
    model: Model, dtype: torch.dtype, layer_devices: Sequence[torch.device]
) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name in model.shapes:
        layer = int(name.split(".")[1]) if name.startswith("layers.") else 0
        is_twin = name == "head.weight" and model.config.tied_head
        weights[name] = (
            weights["embed.weight"]
            if is_twin
            else read_weight(model, name, dtype, layer_devices[layer])
        )
    return weights
