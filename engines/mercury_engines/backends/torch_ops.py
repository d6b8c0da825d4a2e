"""The decoder's operations in eager torch, for inference and for training."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class TorchOps:
    """Each operation runs where its weight lies, which is all that sharding by layer needs."""

    def __init__(self, weights: Mapping[str, Tensor], norm_eps: float, attend: Attend) -> None:
        self._weights = weights
        self._norm_eps = norm_eps
        self._attend = attend

    def embed(self, module: str, ids: Tensor) -> Tensor:
        table = self._weights[f"{module}.weight"]
        return functional.embedding(ids.to(table.device), table)

    def linear(self, module: str, x: Tensor) -> Tensor:
        weight = self._weights[f"{module}.weight"]
        return functional.linear(x.to(weight), weight, self._weights.get(f"{module}.bias"))

    def norm(self, module: str, x: Tensor) -> Tensor:
        weight = self._weights[f"{module}.weight"]
        runs = x.to(weight.device, torch.float32).unflatten(-1, (-1, len(weight)))
        normed: Tensor = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + self._norm_eps)
        return (normed.to(weight.dtype) * weight).flatten(-2)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a.to(b.device) + b

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b.to(a.device)).sum(-1, keepdim=True)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=-1)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=-1)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def attend(self, cache_layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._attend(cache_layer, q, k, v)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `[..., heads * head_size]` by angles `[..., head_size / 2]`."""
    first, second = x.unflatten(-1, (-1, 2, cos.shape[-1])).unbind(-2)
    cos, sin = cos.to(x).unsqueeze(-2), sin.to(x).unsqueeze(-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(-2)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, head_size: int) -> Tensor:
    """Grouped-query attention over `[batch, tokens, heads * head_size]`."""
    q, k, v = (x.unflatten(-1, (-1, head_size)).transpose(1, 2) for x in (q, k, v))
    mixed = functional.scaled_dot_product_attention(q, k, v, mask.to(q.device), enable_gqa=True)
    return mixed.transpose(1, 2).flatten(-2)
