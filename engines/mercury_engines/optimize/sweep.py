"""One pass over all the samples, in which each product is judged or rounded when it is reached."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from mercury_engines.backends.eager.ops import TorchOps
from mercury_engines.models.model import Model
from mercury_engines.models.ops import Ops
from mercury_engines.models.packed import LEVELS, Packed, can_hold, mixed, nearest
from mercury_engines.optimize import passes
from mercury_engines.optimize.gradients import Stakes
from mercury_engines.optimize.rounding import Curvature, rounded, with_residual
from mercury_engines.optimize.samples import Sample
from mercury_engines.progress import Progress

_FP8_HEADROOM = 2.0  # For inputs larger than any sample's. It costs a float no precision.
_PROBED_ROWS = 256
_SURVEYED_BATCHES = 4

Visit = Callable[[str, int | None, Tensor, Tensor, Tensor | None], Tensor]
"""Given a module, an expert, its weight, its inputs and the exact ones, it returns the weight to go on with."""


class _Visiting(TorchOps):
    """With `is_paired`, the first half of the rows go through the exact model, as the others' guide."""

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

    def mix(
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        run: Callable[[Ops[Tensor], Tensor], Tensor],
    ) -> Tensor:
        """The halves may choose other experts, so their rows no longer pair up."""
        if not self._is_paired:
            return super().mix(x, experts, weights, run)
        exact, own = zip(x.chunk(2), experts.chunk(2), weights.chunk(2), strict=True)
        return torch.cat([self._exact.mix(*exact, run), super().mix(*own, run)])


def _curvature(stakes: Stakes | None, expert: int | None, inputs: Tensor) -> Curvature:
    by_token = torch.cat(stakes.by_token) if stakes else torch.ones(1)
    if expert is not None or stakes is None:
        by_token = by_token.mean().expand(len(inputs))
    return Curvature(inputs, by_token[: len(inputs)].to(inputs.device), expert is not None)


@torch.no_grad()
def survey(
    model: Model,
    samples: Sequence[Sample],
    stakes: Mapping[str, Stakes],
    device: torch.device,
    progress: Progress,
) -> dict[str, dict[str, float]]:
    """For each module and precision, the divergence that it alone would add to a scored token."""
    losses = {module: dict.fromkeys(LEVELS, 0.0) for module in stakes}
    seen: set[str] = set()
    all_rows = sum(len(sample.rows) for sample in samples)
    samples = [s for batch in islice(passes.in_batches(samples), _SURVEYED_BATCHES) for s in batch]

    def visit(module: str, expert: int | None, weight: Tensor, x: Tensor, _: object) -> Tensor:
        seen.add(module)
        progress("Estimating each layer's loss", len(seen), len(stakes))
        rows = weight[:: max(1, len(weight) // _PROBED_ROWS)]
        curvature = _curvature(stakes[module], expert, mixed(x))
        cost = curvature.cost(is_passed_on=module != "head") / 2
        for precision in LEVELS:
            if can_hold(precision, f"{module}.weight", weight.shape):
                noise = (nearest(rows, precision).widened() - mixed(rows)).square().sum()
                share = float(noise / rows.square().sum().clamp(min=1e-30))
                losses[module][precision] += share * cost
        return weight

    _, hidden = passes.run(model, samples, device, partial(_Visiting, visit, False))
    visit("head", None, model.read("head.weight").to(hidden), hidden, None)
    return {
        module: {
            precision: loss / len(hidden) + stakes[module].of_inputs.get(precision, 0.0) / all_rows
            for precision, loss in each.items()
            if can_hold(precision, f"{module}.weight", model.shapes[f"{module}.weight"])
        }
        for module, each in losses.items()
    }


@dataclass
class _Rounder:
    precisions: Mapping[str, str]
    stakes: Mapping[str, Stakes]
    spare_bytes: float
    progress: Progress
    made: dict[str, dict[int | None, Packed]] = field(default_factory=dict)

    def __call__(
        self, module: str, expert: int | None, weight: Tensor, x: Tensor, exact: Tensor | None
    ) -> Tensor:
        made, precision = self.made.setdefault(module, {}), self.precisions[module]
        self.progress("Rounding", len(self.made), len(self.precisions) - 1)
        if precision == "bf16":
            return weight
        inputs, target, stakes = mixed(x), mixed(weight), self.stakes.get(module)
        curvature = _curvature(stakes, expert, inputs)
        if exact is not None:
            target = curvature.corrected(target, mixed(exact - x))
        packed = rounded(target, precision, curvature)
        if precision == "fp8":
            peak = inputs.abs().max().clamp(min=1e-6)
            packed = replace(packed, input_scale=peak * _FP8_HEADROOM / LEVELS["fp8"])
        if precision == "int4" and expert is None and stakes:
            by_output, before = torch.as_tensor(stakes.by_output).to(x.device), packed.nbytes
            packed = with_residual(packed, target, curvature, by_output, self.spare_bytes)
            self.spare_bytes -= packed.nbytes - before
        made[expert] = packed.map(Tensor.cpu)
        return mixed(packed.widened())


@torch.no_grad()
def round_all(
    model: Model,
    samples: Sequence[Sample],
    stakes: Mapping[str, Stakes],
    precisions: Mapping[str, str],
    spare_bytes: float,
    device: torch.device,
    progress: Progress,
) -> dict[str, Tensor | Packed]:
    """Every weight to store. Low-rank residuals may take `spare_bytes` in all."""
    rounder = _Rounder(precisions, stakes, spare_bytes, progress)
    passes.run(model, [*samples, *samples], device, partial(_Visiting, rounder, True))
    weights: dict[str, Tensor | Packed] = {}
    for name in model.own_names:
        module, weight = name.removesuffix(".weight"), model.read(name)
        precision = precisions.get("head" if module == "embed" else module)
        made = rounder.made.get(module, {})
        if precision in (None, "bf16"):
            weights[name] = weight.bfloat16() if precision else weight
        elif weight.dim() == 3:
            each = (made.get(i) or nearest(one, precision) for i, one in enumerate(weight))
            weights[name] = Packed.stacked(list(each))
        else:  # A table's rows are also looked up, where error that was passed on would not cancel.
            weights[name] = made.get(None) or nearest(weight, precision)
    return weights
