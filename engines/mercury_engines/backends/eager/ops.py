"""The decoder's operations in eager torch, for inference and for training."""

import copy
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.adapted import Adapted
from mercury_engines.models.config import AttentionConfig, MoeConfig
from mercury_engines.models.ops import Ops
from mercury_engines.models.packed import Packed, mixed
from mercury_engines.tensors import beside

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Weights = Mapping[str, Tensor | Packed]

_WIDENED_ELEMENTS = 2**22  # Of a packed weight at a time.


class TorchOps(Ops[Tensor]):
    """Each operation runs where its weight lies, which is all that sharding by layer needs."""

    def __init__(
        self,
        weights: Weights,
        norm_eps: float,
        attend: Attend,
        adapted: Adapted | None = None,
    ) -> None:
        self._weights = weights
        self._norm_eps = norm_eps
        self._attend = attend
        self._adapted = adapted
        self._expert: int | None = None

    def embed(self, module: str, ids: Tensor) -> Tensor:
        table = self._weights[f"{module}.weight"]
        if isinstance(table, Packed):
            rows = mixed(table[beside(table.values, ids)].widened())
            return rows.to(self._dense("norm.weight").dtype)
        return functional.embedding(beside(table, ids), table)

    def linear(self, module: str, x: Tensor) -> Tensor:
        y = self._matmul(module, x)
        if f"{module}.bias" in self._weights:
            y = y + self._dense(f"{module}.bias")
        owners, adapters = self._adapted or (x, ())
        for index, factors in enumerate(adapters):
            if module in factors:
                down, up = factors[module]
                is_own = (beside(y, owners) == index)[:, None]
                y = y + functional.linear(functional.linear(x.to(down), down).where(is_own, 0), up)
        return y

    def norm(self, module: str, x: Tensor) -> Tensor:
        weight = self._dense(f"{module}.weight")
        return (
            self._normed_runs(x.to(weight.device), len(weight)).to(weight.dtype) * weight
        ).flatten(-2)

    def unit_norm(self, x: Tensor, size: int) -> Tensor:
        return self._normed_runs(x, size).to(x.dtype).flatten(-2)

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
        return torch.cat(list(parts), dim=-1)

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def attend(self, cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._attend(cache_layer, q, k, v)

    def route(self, module: str, x: Tensor, moe: MoeConfig) -> tuple[Tensor, Tensor]:
        logits = functional.linear(x.float(), self._dense(f"{module}.weight"))
        scores = logits.sigmoid() if moe.sigmoid else logits.softmax(dim=-1)
        has_bias = f"{module}.bias" in self._weights
        ranking = scores + self._dense(f"{module}.bias") if has_bias else scores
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

    def mix(
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        run: Callable[[Ops[Tensor], Tensor], Tensor],
    ) -> Tensor:
        total, one = torch.zeros_like(x, dtype=torch.float32), copy.copy(self)
        for one._expert in experts.unique().tolist():
            rows, ranks = (experts == one._expert).nonzero(as_tuple=True)
            total.index_add_(0, rows, run(one, x[rows]) * weights[rows, ranks, None])
        return total.to(x.dtype)

    def _matmul(self, module: str, x: Tensor) -> Tensor:
        weight = self._weights[f"{module}.weight"]
        weight = weight if self._expert is None else weight[self._expert]
        if not isinstance(weight, Packed):
            return functional.linear(x.to(weight), weight)
        x = weight.operand(x.to(weight.values.device, self._dense("norm.weight").dtype))
        step = max(1, _WIDENED_ELEMENTS // x.shape[-1])
        starts = range(0, len(weight.values), step)
        parts = [functional.linear(x, weight[at : at + step].widened(x.dtype)) for at in starts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _dense(self, name: str) -> Tensor:
        weight = self._weights[name]
        assert not isinstance(weight, Packed)
        return weight

    def _normed_runs(self, x: Tensor, size: int) -> Tensor:
        runs: Tensor = x.float().unflatten(-1, (-1, size))
        return runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + self._norm_eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    """Rotate the start of each head of `[..., heads * head_size]` by angles `[..., pairs]`."""
    pairs = cos.shape[-1]
    first, second, rest = x.unflatten(-1, (-1, head_size)).split(
        [pairs, pairs, head_size - 2 * pairs], dim=-1
    )
    cos, sin = cos.to(x).unsqueeze(-2), sin.to(x).unsqueeze(-2)
    return torch.cat(
        [first * cos - second * sin, second * cos + first * sin, rest], dim=-1
    ).flatten(-2)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, shape: AttentionConfig) -> Tensor:
    """Grouped-query attention over `[batch, tokens, heads * head_size]`."""
    q, k, v = (x.unflatten(-1, (-1, shape.head_size)).transpose(1, 2) for x in (q, k, v))
    mixed = functional.scaled_dot_product_attention(
        q, k, v, mask.to(q.device), scale=shape.scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(-2)
