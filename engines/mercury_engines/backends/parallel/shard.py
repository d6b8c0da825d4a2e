"""Divides a model's weights among the ranks.

Attention is divided by head, MLPs and experts by hidden unit, and the embedding and the output head by
vocabulary. A layer therefore needs two all-reduces, and each rank's KV cache holds only its own heads.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from mercury_engines.errors import MercuryError
from mercury_engines.models.config import AttentionConfig, DecoderConfig
from mercury_engines.models.decoder import decoder_shapes
from mercury_engines.models.denoiser import DenoiserConfig, denoiser_shapes
from mercury_engines.models.model import Model

VOCAB_PARALLEL = ("embed", "head")
ROW_PARALLEL = ("out", "down")
"""The matmuls whose input features are divided, so that each rank computes a partial sum."""


def require_divisible(model: Model | None, size: int, gpus: int, precision: str) -> None:
    """Raises unless the model can be divided among `size` ranks. With no `gpus`, they run on the CPU."""
    if size > 1 and model:
        shard_config(model, size)
        if model.dflash_checkpoint:
            raise MercuryError("tensor_parallel_size above 1 cannot run a DFlash or DSpark drafter")
    if 0 < gpus < size:
        raise MercuryError(
            f"tensor_parallel_size is {size}, but this process sees {gpus} of the GPUs"
        )
    if size > 1 and precision not in ("fp32", "bf16"):
        raise MercuryError(f"tensor_parallel_size above 1 needs bf16 or fp32, not {precision}")


def shard_config(model: Model, size: int) -> tuple[DecoderConfig, DenoiserConfig | None]:
    def part(count: int, what: str) -> int:
        if count % size:
            raise MercuryError(
                f"tensor_parallel_size {size} does not divide the model's {count} {what}; "
                "choose one that does"
            )
        return count // size

    def attention(layer: AttentionConfig) -> AttentionConfig:
        heads = part(layer.num_heads, "attention heads")
        # With more ranks than KV heads, neighbouring ranks each hold a copy of the same head.
        is_replicated = size % layer.num_kv_heads == 0
        kv_heads = 1 if is_replicated else part(layer.num_kv_heads, "key-value heads")
        return replace(layer, num_heads=heads, num_kv_heads=kv_heads)

    config, moe, denoiser = model.config, model.config.moe, model.denoiser
    layers, mlp_size = tuple(map(attention, config.attention)), part(config.mlp_size, "MLP units")
    if moe:
        expert_size = part(moe.expert_size, "units in an expert")
        shared_size = part(moe.shared_size, "shared units")
        moe = replace(moe, expert_size=expert_size, shared_size=shared_size)
    if denoiser:
        denoiser = replace(denoiser, mlp_size=part(denoiser.mlp_size, "denoiser units"))
    return replace(config, attention=layers, mlp_size=mlp_size, moe=moe), denoiser


class Shard(Model):
    """One rank's part of a model. It looks like a narrower model, and reads no other rank's rows."""

    def __init__(self, whole: Model, rank: int, size: int) -> None:
        vars(self).update(vars(whole))
        self._whole, self.rank, self.size = whole, rank, size
        self.config, self.denoiser = shard_config(whole, size)
        vocab = whole.config.vocab_size
        self.vocabulary = range(rank * vocab // size, (rank + 1) * vocab // size)
        table = (len(self.vocabulary), whole.config.hidden_size)
        self.shapes = (
            whole.shapes
            | decoder_shapes(self.config)
            | (denoiser_shapes(self.config, self.denoiser) if self.denoiser else {})
            | {f"{module}.weight": table for module in VOCAB_PARALLEL}
        )

    def read(self, name: str) -> Tensor:
        module, kind = name.rsplit(".", 1)
        shape, whole_shape = self.shapes[name], self._whole.shapes[name]
        is_row_parallel = module.rsplit(".", 1)[-1] in ROW_PARALLEL
        if is_row_parallel and kind == "bias" and self.rank:
            return torch.zeros(shape)
        if shape == whole_shape:
            return self._whole.read(name)
        width = whole_shape[-1] if kind == "weight" else 1
        parts = [part.view(-1, width) for part in self._whole.parts(name)]
        if is_row_parallel:
            columns = slice(self.rank * shape[-1], (self.rank + 1) * shape[-1])
            return torch.cat([part[:, columns] for part in parts]).view(shape)
        return _take_rows(parts, self._rows(module, sum(map(len, parts)), shape)).view(shape)

    def _rows(self, module: str, total: int, shape: Sequence[int]) -> list[range]:
        if module in VOCAB_PARALLEL:
            return [self.vocabulary]
        if module.endswith("gate_up"):  # Each MLP or expert has its gate rows, then its up rows.
            own = shape[-2 if len(shape) > 1 else 0] // 2
            return [range(at, at + own) for at in range(self.rank * own, total, own * self.size)]
        index = int(module.split(".")[-2])
        if self.denoiser and module.startswith("denoiser."):
            index = self.denoiser.cache_layers[index]
        whole, layer = self._whole.config.attention[index], self.config.attention[index]
        query = self.rank * layer.query_width
        key = whole.query_width + self.rank * whole.num_kv_heads // self.size * whole.head_size
        kv = [range(at, at + layer.kv_width) for at in range(key, total, whole.kv_width)]
        return [range(query, query + layer.query_width), *kv]


def _take_rows(parts: Sequence[Tensor], wanted: Sequence[range]) -> Tensor:
    """Takes rows from `parts` as if they were concatenated. No range may cross from one part into the next."""
    starts = list(accumulate(map(len, parts), initial=0))
    places = ((bisect_right(starts, rows.start) - 1, rows) for rows in wanted)
    pieces = [parts[i][rows.start - starts[i] : rows.stop - starts[i]] for i, rows in places]
    return torch.cat(pieces)
