"""One rank's part of a model.

Attention is divided by head, MLPs and experts by hidden unit, and the embedding and the head by
token. So a layer needs two sums over the group, and each rank caches only its own heads' keys.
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

BY_TOKEN = ("embed", "head")
SUMMED = ("out", "down")
"""Products whose inputs are divided, so that each rank holds a part of the sum."""


def shard_config(model: Model, size: int) -> tuple[DecoderConfig, DenoiserConfig | None]:
    def part(count: int, what: str) -> int:
        if count % size:
            raise MercuryError(
                f"tensor_parallel_size {size} does not divide the model's {count} {what}; choose one that does"
            )
        return count // size

    def attention(layer: AttentionConfig) -> AttentionConfig:
        heads = part(layer.num_heads, "attention heads")
        # With more ranks than key heads, neighbouring ranks each hold a copy of one.
        kv_heads = (
            1 if size % layer.num_kv_heads == 0 else part(layer.num_kv_heads, "key-value heads")
        )
        return replace(layer, num_heads=heads, num_kv_heads=kv_heads)

    config, moe, denoiser = model.config, model.config.moe, model.denoiser
    config = replace(
        config,
        attention=tuple(map(attention, config.attention)),
        mlp_size=part(config.mlp_size, "MLP units"),
        moe=moe
        and replace(
            moe,
            expert_size=part(moe.expert_size, "units in an expert"),
            shared_size=part(moe.shared_size, "shared units"),
        ),
    )
    return config, denoiser and replace(
        denoiser, mlp_size=part(denoiser.mlp_size, "denoiser units")
    )


class Shard(Model):
    """Looks like a narrower model, and reads no other rank's rows."""

    def __init__(self, whole: Model, rank: int, size: int) -> None:
        vars(self).update(vars(whole))
        self._whole, self._rank, self._size = whole, rank, size
        self.config, self.denoiser = shard_config(whole, size)
        vocab = whole.config.vocab_size
        self.vocabulary = range(rank * vocab // size, (rank + 1) * vocab // size)
        table = (len(self.vocabulary), whole.config.hidden_size)
        self.shapes = (
            whole.shapes
            | decoder_shapes(self.config)
            | (denoiser_shapes(self.config, self.denoiser) if self.denoiser else {})
            | {f"{module}.weight": table for module in BY_TOKEN}
        )

    def read(self, name: str) -> Tensor:
        module, kind = name.rsplit(".", 1)
        shape, whole_shape = self.shapes[name], self._whole.shapes[name]
        is_summed = module.rsplit(".", 1)[-1] in SUMMED
        if is_summed and kind == "bias" and self._rank:
            return torch.zeros(shape)
        if shape == whole_shape:
            return self._whole.read(name)
        width = whole_shape[-1] if kind == "weight" else 1
        parts = [part.view(-1, width) for part in self._whole.parts(name)]
        if is_summed:
            columns = slice(self._rank * shape[-1], (self._rank + 1) * shape[-1])
            return torch.cat([part[:, columns] for part in parts]).view(shape)
        return _take_rows(parts, self._rows(module, sum(map(len, parts)), shape)).view(shape)

    def _rows(self, module: str, total: int, shape: Sequence[int]) -> list[range]:
        if module in BY_TOKEN:
            return [self.vocabulary]
        if module.endswith("gate_up"):  # Gates and then ups, for one MLP or each expert in turn.
            own = shape[-2 if len(shape) > 1 else 0] // 2
            return [range(at, at + own) for at in range(self._rank * own, total, own * self._size)]
        index = int(module.split(".")[-2])
        if self.denoiser and module.startswith("denoiser."):
            index = self.denoiser.cache_layers[index]
        whole, layer = self._whole.config.attention[index], self.config.attention[index]
        query = self._rank * layer.query_width
        key = whole.query_width + self._rank * whole.num_kv_heads // self._size * whole.head_size
        keys_and_values = [
            range(at, at + layer.kv_width) for at in range(key, total, whole.kv_width)
        ]
        return [range(query, query + layer.query_width), *keys_and_values]


def _take_rows(parts: Sequence[Tensor], wanted: Sequence[range]) -> Tensor:
    """Rows of the joined `parts`. No range crosses from one part into the next."""
    starts = list(accumulate(map(len, parts), initial=0))
    places = ((bisect_right(starts, rows.start) - 1, rows) for rows in wanted)
    return torch.cat(
        [parts[i][rows.start - starts[i] : rows.stop - starts[i]] for i, rows in places]
    )
