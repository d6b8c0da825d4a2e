"""The reference back end, which runs the model in eager torch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mercury_engines.backends.base import Activations, Backend, Span
from mercury_engines.backends.kv_cache import KVCache
from mercury_engines.backends.layout import conditioning_of, lay_out, run_grouped
from mercury_engines.backends.lora import LoraBatch, adapters_of
from mercury_engines.backends.torch.ops import Attend, TorchOps, Weights, attention, rotate
from mercury_engines.models import dflash
from mercury_engines.models.config import DFlashConfig
from mercury_engines.models.decoder import decode, head
from mercury_engines.models.denoiser import Block, Slot, denoise, read_out
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops
from mercury_engines.models.weights.adapters import Adapter, Factors
from mercury_engines.models.weights.packed import Packed, hadamard_rotate

Wrap = Callable[[Ops[Tensor]], Ops[Tensor]]


def read_weight(model: Model, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Routers stay in fp32. In bf16 their scores would tie, and pick other experts than in training.
    return model.read(name).to(device, torch.float32 if ".router." in name else dtype).contiguous()


class TorchBackend(Backend):
    """Runs on one device, or with its layers spread over several."""

    _operations: Callable[[Weights, float, Attend, LoraBatch | None], Ops[Tensor]] = TorchOps

    def __init__(
        self,
        model: Model,
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        layer_devices: Sequence[torch.device],
        *,
        weights: Weights | None = None,
        wrap: Wrap | None = None,
        precision: str = "",
        int8_cache: bool = False,
    ) -> None:
        """Loads the weights, unless `weights` supplies them. Tensor parallelism adds its all-reduces by `wrap`.

        Quantised weights stay quantised, and each is dequantised to `dtype` only while it is in use.
        """
        self._config = model.config
        self._denoiser = model.denoiser
        self._wrap = wrap
        self._dtype, self._devices = dtype, layer_devices
        if weights is None:
            weights = _load(model, precision, dtype, layer_devices)
        self._weights = weights
        self._placed: WeakKeyDictionary[Adapter, Mapping[str, Factors]] = WeakKeyDictionary()
        heads = model.config.layer_heads
        # A drafter's layers are on the first device.
        devices = [*layer_devices, *[layer_devices[0]] * (len(heads) - len(layer_devices))]
        self.kv_cache = KVCache(heads, num_pages, page_size, dtype, devices, int8_cache)

    def forward(self, spans: Sequence[Span]) -> Activations:
        return Activations(*run_grouped(spans, self._forward))

    def head(self, hidden: Tensor) -> Tensor:
        return head(self._row_ops(), self._config, hidden).float()

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        table = self._weights["embed.weight"]
        if isinstance(table, Packed):
            return hadamard_rotate(probabilities.to(table.scales) @ table.dequantised())
        return (probabilities.to(table) @ table).float()

    def denoise(self, spans: Sequence[Span], block: Block[Tensor]) -> Tensor:
        assert self._denoiser is not None
        return denoise(self._ops(spans, []), self._config, self._denoiser, block)

    def read_out(self, slot: Slot[Tensor]) -> tuple[Tensor, Tensor]:
        assert self._denoiser is not None
        logits, correction = read_out(self._row_ops(), self._denoiser, slot)
        return logits.float(), correction.float()

    def denoise_block(self, spans: Sequence[Span]) -> Tensor:
        def run(group: Sequence[Span]) -> list[Tensor]:
            tokens = torch.tensor([token for span in group for token in span.tokens])
            ops = self._ops(group, [], self._dflash.layers.norm_eps)
            return [dflash.denoise_block(ops, self._config, self._dflash, tokens)]

        return run_grouped(spans, run)[0]

    def draft_head(self, states: Tensor) -> Tensor:
        return dflash.draft_head(self._row_ops(), self._dflash, states).float()

    def sequential_heads(self, states: Tensor, previous: Tensor) -> Mapping[str, Tensor]:
        outputs = dflash.sequential_heads(self._row_ops(), self._dflash, states, previous)
        return {name: output.float() for name, output in outputs.items()}

    @property
    def _dflash(self) -> DFlashConfig:
        assert self._config.dflash is not None
        return self._config.dflash

    def _forward(self, spans: Sequence[Span]) -> Activations:
        kv: list[Tensor] = []
        tokens = torch.tensor([token for span in spans for token in span.tokens])
        config = self._config
        conditioning = conditioning_of(spans, config.hidden_size) if config.family.gemma else None
        hidden = decode(self._ops(spans, kv), config, tokens, conditioning)
        return Activations(hidden, torch.cat([part.to(hidden.device) for part in kv], dim=1))

    def _row_ops(self) -> Ops[Tensor]:
        """Returns operations for the networks that take rows one by one, without attention or adapters."""
        return self._ops_with(_no_attention, None, 0.0)

    def _ops(self, spans: Sequence[Span], kv: list[Tensor], norm_eps: float = 0.0) -> Ops[Tensor]:
        """Returns operations whose attention serves `spans`, and appends the new keys and values to `kv`."""
        config, kinds = self._config, self._config.attention_kinds
        layout = lay_out(spans, self.kv_cache.page_size, kinds)

        def attend(cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            shape = config.cache_layers[cache_layer]
            view = layout.views[kinds.index(shape)]
            arrays = (layout.pad, layout.unpad, layout.page_table, view.cos, view.sin, view.mask)
            pad, unpad, pages, cos, sin, mask = (torch.from_numpy(a).to(q.device) for a in arrays)
            kv.extend((k := rotate(k, cos, sin, shape.head_size), v))
            if not q.shape[1]:
                return q
            q = rotate(q, cos, sin, shape.head_size)
            if view.query_gain is not None:
                q = q * torch.from_numpy(view.query_gain).to(q)
            pairs = zip(self.kv_cache.gather(cache_layer, pages), (k, v), strict=True)
            keys, values = (torch.cat([old.to(q.device), new[pad]], dim=1) for old, new in pairs)
            return attention(q[pad], keys, values, mask, shape).flatten(0, 1)[unpad]

        adapters, owners = adapters_of(spans)
        return self._ops_with(attend, LoraBatch(owners, self._factors(adapters)), norm_eps)

    def _ops_with(self, attend: Attend, lora: LoraBatch | None, norm_eps: float) -> Ops[Tensor]:
        """A `norm_eps` of 0 stands for the decoder's."""
        ops = self._operations(self._weights, norm_eps or self._config.norm_eps, attend, lora)
        return self._wrap(ops) if self._wrap else ops

    def _factors(self, adapters: Sequence[Adapter]) -> list[Mapping[str, Factors]]:
        """Returns each adapter's LoRA matrices on their layers' devices, cached while it stays loaded."""
        for adapter in set(adapters) - set(self._placed):
            self._placed[adapter] = {
                module: Factors(*(f.to(_device(module, self._devices), self._dtype) for f in pair))
                for module, pair in adapter.factors.items()
            }
        return [self._placed[adapter] for adapter in adapters]


def _no_attention(cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    raise AssertionError("this network has no attention")


def _device(name: str, layer_devices: Sequence[torch.device]) -> torch.device:
    return layer_devices[int(name.split(".")[1]) if name.startswith("layers.") else 0]


def _load(
    model: Model, precision: str, dtype: torch.dtype, layer_devices: Sequence[torch.device]
) -> Weights:
    weights: dict[str, Tensor | Packed] = {}
    for name in model.shapes:
        device = _device(name, layer_devices)
        if name == "head.weight" and model.config.tied_head:
            weights[name] = weights["embed.weight"]
        elif packed := model.packed(name, precision):
            weights[name] = packed.map(partial(Tensor.to, device=device, copy=True))
        else:
            weights[name] = read_weight(model, name, dtype, device)
    return weights
