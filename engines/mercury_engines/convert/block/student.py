"""The model in training: a frozen base with a LoRA, or all of its weights."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.torch.ops import Attend, TorchOps
from mercury_engines.convert.block.batches import GroupBatch
from mercury_engines.models.decoder import decode, head
from mercury_engines.models.model import Model
from mercury_engines.models.weights.adapters import adaptable
from mercury_engines.models.weights.trained import TrainedFile, lora_names


class _LoraOps(TorchOps):
    def __init__(self, weights: Mapping[str, Tensor], norm_eps: float, attend: Attend) -> None:
        super().__init__(weights, norm_eps, attend)
        self._factors = weights

    def linear(self, module: str, x: Tensor) -> Tensor:
        y, (down, up) = super().linear(module, x), lora_names(f"{module}.weight")
        if down not in self._factors:
            return y
        return y.addmm_(functional.linear(x, self._factors[down]), self._factors[up])


class Student:
    """`weights` are those that are trained, in fp32. A pass computes in bf16 where the device is fast at it."""

    def __init__(
        self,
        base: Model,
        rank: int | None,
        earlier: TrainedFile | None,
        seed: int,
        device: torch.device,
    ) -> None:
        """Without a `rank`, every weight is trained. Training goes on from `earlier`, if there is one."""
        self.config, self.device = base.config, device
        self._dtype = torch.bfloat16 if _has_fast_bf16(device) else torch.float32
        self._names = {name: base.canonical_name(name) for name in base.shapes}
        own = [
            name for name in base.canonical_names if rank is None or name.endswith("norm.weight")
        ]
        start = {name: base.read(name) for name in own}
        if rank:
            start |= _initial_factors(adaptable(base.config), rank, seed)
        if earlier:
            start = {name: _grown(earlier.read(name), fresh) for name, fresh in start.items()}
        self.weights = {
            n: w.to(device, torch.float32, copy=True).requires_grad_() for n, w in start.items()
        }
        frozen = (name for name in base.canonical_names if name not in start)
        self._frozen = {name: self._cast(name, base.read(name).to(device)) for name in frozen}

    def forward(self, batch: GroupBatch) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns the scored rows' states, `[scored, hidden]`, and the head that gives their logits."""
        weights = self._frozen | {name: self._cast(name, own) for name, own in self.weights.items()}
        weights |= {name: weights[stored] for name, stored in self._names.items()}
        ops = _LoraOps(weights, self.config.norm_eps, batch.attend)
        return decode(ops, self.config, batch.tokens, None)[batch.scored], partial(
            head, ops, self.config
        )

    def _cast(self, name: str, weight: Tensor) -> Tensor:
        """A router always computes in fp32."""
        return weight.to(torch.float32 if ".router." in name else self._dtype)


def _initial_factors(
    shapes: Mapping[str, tuple[int, ...]], rank: int, seed: int
) -> dict[str, Tensor]:
    generator, factors = torch.Generator().manual_seed(seed), {}
    for module, (outputs, inputs) in shapes.items():
        down, up = lora_names(f"{module}.weight")
        factors[down] = torch.randn(rank, inputs, generator=generator) / math.sqrt(inputs)
        factors[up] = torch.zeros(rank, outputs)
    return factors


def _grown(trained: Tensor, fresh: Tensor) -> Tensor:
    """At a higher rank, a factor gains fresh rows. Those of `up` are zero, so the model starts as it was."""
    return torch.cat([trained, fresh[len(trained) :]])


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
