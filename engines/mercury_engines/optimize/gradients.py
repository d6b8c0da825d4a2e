"""How much each product's error, at each token, moves the model's predictions.

An error `e` in a product's result adds about `(g . e)^2 / 2` to the divergence, where `g` is the
gradient of the log-probability of tokens drawn from the model itself.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.eager.ops import TorchOps
from mercury_engines.models.decoder import head
from mercury_engines.models.model import Model
from mercury_engines.models.packed import LEVELS, mixed
from mercury_engines.optimize import passes
from mercury_engines.optimize.samples import Sample
from mercury_engines.progress import Progress

FP8_NOISE = 0.0265**2  # The mean square of its relative rounding error.
_HEAD_ROWS = 256


@dataclass
class Stakes:
    """Of one module. Sums are over all samples."""

    by_token: list[Tensor] = field(default_factory=list)
    """`g^2` over the outputs, each times the mean square of its weights, as its rounding noise is."""
    by_output: Tensor | float = 0.0
    of_inputs: dict[str, float] = field(default_factory=lambda: {"int8": 0.0, "fp8": 0.0})
    """The divergence that rounding its inputs adds."""


class _Matmul(torch.autograd.Function):
    """It reads its weight again on the way back, so that the model is never in memory whole."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, read: Callable[[], Tensor], stakes: Stakes, at: int
    ) -> Tensor:
        inputs = mixed(x)
        step = inputs.abs().amax(dim=1) / LEVELS["int8"]
        noise = {"int8": step.square() / 12, "fp8": FP8_NOISE * inputs.square().mean(dim=1)}
        context.held = (read, stakes, at, noise)
        return functional.linear(x, read())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        read, stakes, at, noise = context.held
        weight = read()
        passed, squares = gradients[0] @ weight, gradients[0].square()
        stakes.by_token[at] = (squares @ weight.square().mean(dim=1)).cpu()
        stakes.by_output = stakes.by_output + squares.sum(dim=0).cpu()
        for precision, variance in noise.items():
            stakes.of_inputs[precision] += float(passed.square().sum(dim=1) @ variance) / 2
        return passed, None, None, None


class _Watching(TorchOps):
    def __init__(self, stakes: dict[str, Stakes], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stakes = stakes

    def embed(self, module: str, ids: Tensor) -> Tensor:
        return super().embed(module, ids).requires_grad_()

    def _matmul(self, module: str, x: Tensor) -> Tensor:
        stakes, expert = self._stakes[module], self._expert

        def read() -> Tensor:
            weight = self._dense(f"{module}.weight")
            return weight if expert is None else weight[expert]

        stakes.by_token.append(torch.zeros(len(x)))
        x = x.to(read().device)
        result: Tensor = _Matmul.apply(  # type: ignore[no-untyped-call]
            x if x.requires_grad else x.requires_grad_(), read, stakes, len(stakes.by_token) - 1
        )
        return result


@torch.enable_grad()
def measure_stakes(
    model: Model, samples: Sequence[Sample], device: torch.device, progress: Progress
) -> dict[str, Stakes]:
    stakes: dict[str, Stakes] = defaultdict(Stakes)
    chance, batches = torch.Generator().manual_seed(0), list(passes.in_batches(samples))
    for done, batch in enumerate(batches, 1):
        ops, hidden = passes.run(model, batch, device, partial(_Watching, stakes))
        cut = hidden.detach().requires_grad_()
        for rows in cut.split(_HEAD_ROWS):
            logits = head(ops, model.config, rows)
            odds = logits.detach().softmax(dim=1)
            draws = torch.rand(len(rows), 1, generator=chance).to(device)
            drawn = torch.searchsorted(odds.cumsum(dim=1), draws).clamp_(max=odds.shape[1] - 1)
            logits.backward(odds.scatter_add_(1, drawn, -torch.ones_like(draws)))
        hidden.backward(cut.grad)
        progress("Measuring sensitivity", done, len(batches))
    return dict(stakes)
