"""Forward passes over the samples that estimate each matmul's loss, or round its weight, on reaching it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from mercury_engines.backends.torch.ops import TorchOps
from mercury_engines.models.model import Model
from mercury_engines.models.ops import RunExpert
from mercury_engines.models.weights.packed import (
    MAX_LEVEL,
    Packed,
    can_quantise,
    hadamard_rotate,
    round_to_nearest,
)
from mercury_engines.optimize import passes
from mercury_engines.optimize.gradients import Sensitivity
from mercury_engines.optimize.rounding import Curvature, rounded, with_residual
from mercury_engines.optimize.samples import Sample
from mercury_engines.progress import Progress

_FP8_HEADROOM = 2.0  # Allows for inputs larger than any sample's. A float loses no precision by it.
_PROBED_ROWS = 256
_ESTIMATE_BATCHES = 4

Visit = Callable[[str, int | None, Tensor, Tensor, Tensor | None], Tensor]
"""Takes a module, an expert, its weight, its inputs and the exact model's inputs. Returns the weight to use.

Weights are `[outputs, inputs]`, and inputs are `[tokens, inputs]`.
"""


class _VisitingOps(TorchOps):
    """Calls `visit` at each matmul. If paired, the first half of the rows use exact weights, as a reference."""

    def __init__(self, visit: Visit, is_paired: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._visit, self._is_paired, self._exact = visit, is_paired, TorchOps(*arguments)

    def _matmul(self, module: str, x: Tensor) -> Tensor:
        weight = self._dense(f"{module}.weight")
        weight, x = weight if self._expert is None else weight[self._expert], x.to(weight.device)
        if self._expert is not None or not self._is_paired:
            return x @ self._visit(module, self._expert, weight, x, None).T
        exact, own = x.chunk(2)
        return torch.cat([exact @ weight.T, own @ self._visit(module, None, weight, own, exact).T])

    def mix(self, x: Tensor, experts: Tensor, weights: Tensor, run: RunExpert[Tensor]) -> Tensor:
        """Runs each half's experts separately: the halves may be routed differently, so rows do not pair up."""
        if not self._is_paired:
            return super().mix(x, experts, weights, run)
        exact, own = zip(x.chunk(2), experts.chunk(2), weights.chunk(2), strict=True)
        return torch.cat([self._exact.mix(*exact, run), super().mix(*own, run)])


def _curvature(stats: Sensitivity | None, expert: int | None, inputs: Tensor) -> Curvature:
    by_token = torch.cat(stats.by_token) if stats else torch.ones(1)
    if expert is not None or stats is None:
        by_token = by_token.mean().expand(len(inputs))
    return Curvature(inputs, by_token[: len(inputs)].to(inputs.device), expert is not None)


@torch.no_grad()
def estimate_losses(
    model: Model,
    samples: Sequence[Sample],
    sensitivity: Mapping[str, Sensitivity],
    device: torch.device,
    progress: Progress,
) -> dict[str, dict[str, float]]:
    """Returns the divergence per scored token that each module would add by itself, at each precision."""
    losses = {module: dict.fromkeys(MAX_LEVEL, 0.0) for module in sensitivity}
    seen: set[str] = set()
    all_rows = sum(len(sample.rows) for sample in samples)
    samples = [s for batch in islice(passes.in_batches(samples), _ESTIMATE_BATCHES) for s in batch]

    def visit(module: str, expert: int | None, weight: Tensor, x: Tensor, _: object) -> Tensor:
        seen.add(module)
        progress("Estimating each layer's loss", len(seen), len(sensitivity))
        rows = weight[:: max(1, len(weight) // _PROBED_ROWS)]
        curvature = _curvature(sensitivity[module], expert, hadamard_rotate(x))
        cost = curvature.cost(is_propagated=module != "head") / 2
        for precision in MAX_LEVEL:
            if can_quantise(precision, f"{module}.weight", weight.shape):
                error = round_to_nearest(rows, precision).dequantised() - hadamard_rotate(rows)
                share = float(error.square().sum() / rows.square().sum().clamp(min=1e-30))
                losses[module][precision] += share * cost
        return weight

    _, hidden = passes.run(model, samples, device, partial(_VisitingOps, visit, False))
    visit("head", None, model.read("head.weight").to(hidden), hidden, None)
    return {
        module: {
            precision: loss / len(hidden)
            + sensitivity[module].of_inputs.get(precision, 0.0) / all_rows
            for precision, loss in each.items()
            if can_quantise(precision, f"{module}.weight", model.shapes[f"{module}.weight"])
        }
        for module, each in losses.items()
    }


@dataclass
class _Rounder:
    """A `Visit` that quantises each weight, so that later layers are calibrated on its rounded outputs."""

    precisions: Mapping[str, str]
    sensitivity: Mapping[str, Sensitivity]
    spare_bytes: float
    progress: Progress
    group: int
    results: dict[str, dict[int | None, Packed]] = field(default_factory=dict)

    def __call__(
        self, module: str, expert: int | None, weight: Tensor, x: Tensor, exact: Tensor | None
    ) -> Tensor:
        results, precision = self.results.setdefault(module, {}), self.precisions[module]
        self.progress("Rounding", len(self.results), len(self.precisions) - 1)
        if precision == "bf16":
            return weight
        inputs, target = hadamard_rotate(x), hadamard_rotate(weight)
        stats = self.sensitivity.get(module)
        curvature = _curvature(stats, expert, inputs)
        correction = (
            None if exact is None else curvature.correction(target, hadamard_rotate(exact - x))
        )
        result = rounded(target, precision, curvature, correction, self.group)
        packed = result.packed
        if precision == "fp8":
            peak = inputs.abs().max().clamp(min=1e-6)
            packed = replace(packed, input_scale=peak * _FP8_HEADROOM / MAX_LEVEL["fp8"])
        if precision == "int4" and expert is None and stats:
            by_output, before = torch.as_tensor(stats.by_output).to(x.device), packed.nbytes
            packed = with_residual(result, curvature, by_output, self.spare_bytes)
            self.spare_bytes -= packed.nbytes - before
        results[expert] = packed.map(Tensor.cpu)
        return hadamard_rotate(packed.dequantised())


@torch.no_grad()
def round_all(
    model: Model,
    samples: Sequence[Sample],
    sensitivity: Mapping[str, Sensitivity],
    precisions: Mapping[str, str],
    spare_bytes: float,
    device: torch.device,
    progress: Progress,
    group: int,
) -> dict[str, Tensor | Packed]:
    """Quantises the model, and returns every weight to store. Low-rank residuals share `spare_bytes`."""
    rounder = _Rounder(precisions, sensitivity, spare_bytes, progress, group)
    passes.run(model, [*samples, *samples], device, partial(_VisitingOps, rounder, True))
    weights: dict[str, Tensor | Packed] = {}
    for name in model.canonical_names:
        module, weight = name.removesuffix(".weight"), model.read(name)
        precision = precisions.get("head" if module == "embed" else module)
        results = rounder.results.get(module, {})
        if precision in (None, "bf16"):
            weights[name] = weight.bfloat16() if precision else weight
        elif weight.dim() == 3:
            each = [results.get(i) or round_to_nearest(w, precision) for i, w in enumerate(weight)]
            weights[name] = Packed.stacked(each)
        else:  # The embedding and head round to nearest: in a lookup, propagated error would not cancel.
            weights[name] = results.get(None) or round_to_nearest(weight, precision)
    return weights
