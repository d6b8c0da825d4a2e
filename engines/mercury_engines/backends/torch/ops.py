"""The decoder's operations in eager torch, for inference and for training."""

import copy
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.lora import LoraBatch
from mercury_engines.models.config import AttentionConfig, MoeConfig
from mercury_engines.models.ops import Ops, RunExpert
from mercury_engines.models.weights.packed import Packed, hadamard_rotate
from mercury_engines.tensors import to_device_of

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes a cache layer, queries, keys and values. With queries of no width, it only records the others."""
Weights = Mapping[str, Tensor | Packed]

_DEQUANTISED_ELEMENTS = 2**22  # A quantised weight is dequantised this many elements at a time.


class TorchOps(Ops[Tensor]):
    """Runs each operation on the device of its weight, which is all that spreading layers over GPUs needs."""

    def __init__(
        self, weights: Weights, norm_eps: float, attend: Attend, lora: LoraBatch | None = None
    ) -> None:
        self._weights = weights
        self._norm_eps = norm_eps
        self._attend = attend
        self._lora = lora
        self._expert: int | None = None

    def embed(self, module: str, ids: Tensor) -> Tensor:
        table = self._weights[f"{module}.weight"]
        if isinstance(table, Packed):
            rows = hadamard_rotate(table[to_device_of(table.values, ids)].dequantised())
            return rows.to(self._dense("norm.weight").dtype)
        return functional.embedding(to_device_of(table, ids), table)

    def linear(self, module: str, x: Tensor) -> Tensor:
        y = self._matmul(module, x)
        if f"{module}.bias" in self._weights:
            y = y + self._dense(f"{module}.bias")
        owners, adapters = self._lora or (x, ())
        for index, factors in enumerate(adapters):
            if module in factors:
                down, up = factors[module]
                is_own = (to_device_of(y, owners) == index)[:, None]
                y = y + functional.linear(functional.linear(x.to(down), down).where(is_own, 0), up)
        return y

    def norm(self, module: str, x: Tensor) -> Tensor:
        weight = self._dense(f"{module}.weight")
        normed = self._normed_groups(x.to(weight.device), len(weight))
        return (normed.to(weight.dtype) * weight).flatten(-2)

    def unit_norm(self, x: Tensor, size: int) -> Tensor:
        return self._normed_groups(x, size).to(x.dtype).flatten(-2)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a.to(b.device) + b

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def select(self, flags: Tensor, where_set: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(flags.to(where_set.device, torch.bool)[:, None], where_set, otherwise)

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b.to(a.device)).sum(-1, keepdim=True)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=-1)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.to(parts[0].device) for part in parts], dim=-1)

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def attend(self, cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._attend(cache_layer, q, k, v)

    def store(self, cache_layer: int, k: Tensor, v: Tensor) -> None:
        self._attend(cache_layer, k[:, :0], k, v)

    def route(self, module: str, x: Tensor, moe: MoeConfig) -> tuple[Tensor, Tensor]:
        logits = functional.linear(x.float(), self._dense(f"{module}.weight"))
        scores = logits.sigmoid() if moe.sigmoid else logits.softmax(dim=-1)
        has_bias = f"{module}.bias" in self._weights
        ranking = scores + self._dense(f"{module}.bias") if has_bias else scores
        if moe.capacity:
            ranking = ranking + beyond_capacity(ranking, moe)
        if moe.top_groups < moe.num_groups:
            grouped = ranking.unflatten(-1, (moe.num_groups, -1))
            best = grouped.topk(2).values.sum(dim=-1).topk(moe.top_groups).indices
            kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, True)
            ranking = grouped.where(kept[..., None], -torch.inf).flatten(-2)
        experts = ranking.topk(moe.top_k).indices
        weights = scores.gather(1, experts)
        if moe.normalise:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        if f"{module}.scale" in self._weights:
            weights = weights * self._dense(f"{module}.scale")[experts]
        return experts, weights * moe.scale

    def mix(self, x: Tensor, experts: Tensor, weights: Tensor, run: RunExpert[Tensor]) -> Tensor:
        total, expert_ops = torch.zeros_like(x, dtype=torch.float32), copy.copy(self)
        for expert in experts.unique().tolist():
            expert_ops._expert = expert
            rows, ranks = (experts == expert).nonzero(as_tuple=True)
            total.index_add_(0, rows, run(expert_ops, x[rows]) * weights[rows, ranks, None])
        return total.to(x.dtype)

    def _matmul(self, module: str, x: Tensor) -> Tensor:
        weight = self._weights[f"{module}.weight"]
        weight = weight if self._expert is None else weight[self._expert]
        if not isinstance(weight, Packed):
            return functional.linear(x.to(weight), weight)
        x = weight.operand(x.to(weight.values.device, self._dense("norm.weight").dtype))
        step = max(1, _DEQUANTISED_ELEMENTS // x.shape[-1])
        starts = range(0, len(weight.values), step)
        parts = [functional.linear(x, weight[at : at + step].dequantised(x.dtype)) for at in starts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _dense(self, name: str) -> Tensor:
        weight = self._weights[name]
        assert not isinstance(weight, Packed)
        return weight

    def _normed_groups(self, x: Tensor, size: int) -> Tensor:
        groups: Tensor = x.float().unflatten(-1, (-1, size))
        return groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + self._norm_eps)


def beyond_capacity(ranking: Tensor, moe: MoeConfig) -> Tensor:
    """Returns `[tokens, experts]`: minus infinity for the experts that a token's block does not keep, else 0.

    Every span of such a model is made of whole blocks, so the packed rows are too.
    """
    size = moe.routing_block
    blocks = functional.pad(ranking, (0, 0, 0, -len(ranking) % size), value=-torch.inf)
    best = blocks.unflatten(0, (-1, size)).amax(dim=1)
    bias = torch.full_like(best, -torch.inf).scatter(1, best.topk(moe.capacity).indices, 0.0)
    return bias[:, None].expand(-1, size, -1).flatten(0, 1)[: len(ranking)]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    """Applies the rotary embedding to `[..., heads * head_size]`. `cos` and `sin` are `[..., rotary_pairs]`."""
    pairs = cos.shape[-1]
    heads = x.unflatten(-1, (-1, head_size))
    first, second, rest = heads.split([pairs, pairs, head_size - 2 * pairs], dim=-1)
    cos, sin = cos.to(x).unsqueeze(-2), sin.to(x).unsqueeze(-2)
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return torch.cat(rotated, dim=-1).flatten(-2)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, shape: AttentionConfig) -> Tensor:
    """`q`, `k` and `v` are `[batch, tokens, heads * head_size]`, and `mask` is `[batch, 1, queries, keys]`."""
    q, k, v = (x.unflatten(-1, (-1, shape.head_size)).transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(
        q, k, v, mask.to(q.device), scale=shape.scale, enable_gqa=True
    )
    return out.transpose(1, 2).flatten(-2)
