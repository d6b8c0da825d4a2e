"""Measures how much an error in each matmul, at each token, changes the model's predictions.

An error `e` in a matmul's output adds about `(g . e)^2 / 2` to the KL divergence, where `g` is the gradient,
with respect to that output, of the logprob of tokens sampled from the model itself.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mercury_engines.backends.torch.ops import TorchOps
from mercury_engines.models.decoder import head
from mercury_engines.models.model import Model
from mercury_engines.models.weights.packed import MAX_LEVEL, hadamard_rotate
from mercury_engines.optimize import passes
from mercury_engines.optimize.samples import Sample
from mercury_engines.progress import Progress

FP8_NOISE = 0.0265**2  # The mean square of fp8's relative rounding error.
_HEAD_ROWS = 256


@dataclass
class Sensitivity:
    """How sensitive the predictions are to errors in one module, over all the samples."""

    by_token: list[Tensor] = field(default_factory=list)
    """A `[tokens]` tensor for each call: the sum over the outputs of `g^2` times that output's mean square
    weight, to which its rounding noise is proportional."""
    by_output: Tensor | float = 0.0  # [outputs]: `g^2`, summed over the tokens.
    of_inputs: dict[str, float] = field(default_factory=lambda: {"int8": 0.0, "fp8": 0.0})
    """For each precision, the total divergence added by rounding the module's inputs."""


class _Matmul(torch.autograd.Function):
    """A matmul whose backward pass reads the weight again, so that the whole model is never in memory."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, read: Callable[[], Tensor], stats: Sensitivity, at: int
    ) -> Tensor:
        inputs = hadamard_rotate(x)
        step = inputs.abs().amax(dim=1) / MAX_LEVEL["int8"]
        noise = {"int8": step.square() / 12, "fp8": FP8_NOISE * inputs.square().mean(dim=1)}
        ctx.held = (read, stats, at, noise)
        return functional.linear(x, read())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        read, stats, at, noise = ctx.held
        weight = read()
        grad_input, squares = gradients[0] @ weight, gradients[0].square()
        stats.by_token[at] = (squares @ weight.square().mean(dim=1)).cpu()
        stats.by_output = stats.by_output + squares.sum(dim=0).cpu()
        for precision, variance in noise.items():
            stats.of_inputs[precision] += float(grad_input.square().sum(dim=1) @ variance) / 2
        return grad_input, None, None, None


class _RecordingOps(TorchOps):
    def __init__(self, sensitivities: dict[str, Sensitivity], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sensitivities = sensitivities

    def embed(self, module: str, ids: Tensor) -> Tensor:
        return super().embed(module, ids).requires_grad_()

    def _matmul(self, module: str, x: Tensor) -> Tensor:
        stats, expert = self._sensitivities[module], self._expert

        def read() -> Tensor:
            weight = self._dense(f"{module}.weight")
            return weight if expert is None else weight[expert]

        stats.by_token.append(torch.zeros(len(x)))
        x = x.to(read().device)
        x = x if x.requires_grad else x.requires_grad_()
        result: Tensor = _Matmul.apply(x, read, stats, len(stats.by_token) - 1)  # type: ignore[no-untyped-call]
        return result


@torch.enable_grad()
def measure_sensitivity(
    model: Model, samples: Sequence[Sample], device: torch.device, progress: Progress
) -> dict[str, Sensitivity]:
    """Runs forward and backward passes over the samples, and returns each matmul module's sensitivity."""
    sensitivities: dict[str, Sensitivity] = defaultdict(Sensitivity)
    generator, batches = torch.Generator().manual_seed(0), list(passes.in_batches(samples))
    for done, batch in enumerate(batches, 1):
        ops, hidden = passes.run(model, batch, device, partial(_RecordingOps, sensitivities))
        detached = hidden.detach().requires_grad_()
        for rows in detached.split(_HEAD_ROWS):
            logits = head(ops, model.config, rows)
            probs = logits.detach().softmax(dim=1)
            draws = torch.rand(len(rows), 1, generator=generator).to(device)
            drawn = torch.searchsorted(probs.cumsum(dim=1), draws).clamp_(max=probs.shape[1] - 1)
            # The gradient of the drawn token's negative logprob is the softmax minus its one-hot.
            logits.backward(probs.scatter_add_(1, drawn, -torch.ones_like(draws)))
        hidden.backward(detached.grad)
        progress("Measuring sensitivity", done, len(batches))
    return dict(sensitivities)
