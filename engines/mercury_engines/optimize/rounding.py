"""Second-order rounding of one weight: each input's error is made up for by the inputs still to round.

The methods are those of GPTQ (Frantar et al., 2022), with tokens weighted by their effect on the loss
as in GuidedQuant (Kim et al., 2025), and earlier layers' error corrected as in QEP (Arai and
Ichikawa, 2025). Weights and inputs here are all mixed.
"""

from dataclasses import replace

import torch
from torch import Tensor

from mercury_engines.models.packed import GROUP, Packed, packed_bytes, scales_for, to_levels

_DAMPING = 0.02
_FLOOR = 0.1  # Of the mean weight: no token counts for nothing.
_CEILING = 30.0  # Times the 90th percentile: a few tokens' inputs are a thousand times the others'.
_CORRECTION = 0.5  # Of earlier layers' error. All of it would fit the samples too closely.
_RANKS = (4, 8, 16, 32)


class Curvature:
    """How an error in a weight's row turns into loss: `error @ hessian @ error`."""

    def __init__(self, inputs: Tensor, by_token: Tensor, is_expert: bool = False) -> None:
        """`inputs` is `[tokens, inputs]`. An expert may have had few, and the fewer, the less they count."""
        size, norms = inputs.shape[1], inputs.square().sum(dim=1).clamp(min=1e-20)
        energy = (by_token + _FLOOR * by_token.mean()) * norms
        energy = energy.clamp(max=_CEILING * float(energy.quantile(0.9)))
        self._weighted = inputs * (energy / norms)[:, None]
        hessian = (self._weighted.T @ inputs).double()
        damping = max(_DAMPING, is_expert * size / len(inputs))
        hessian.diagonal().add_(damping * float(hessian.trace()) / size + 1e-30)
        # Upper triangular, with `root @ root.T == hessian`.
        root = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
        self._unit = float(root.diagonal().mean())
        self.root = (root / self._unit).float()
        self.spread = torch.linalg.solve_triangular(
            self.root, torch.eye(size, device=inputs.device), upper=True
        )
        """Row i says how input i's error is passed on to the later ones."""

    def cost(self, is_passed_on: bool) -> float:
        """Of an error of unit variance in every input."""
        felt = self.root.diagonal() if is_passed_on else self.root
        return float(felt.square().sum()) * self._unit**2

    def corrected(self, weight: Tensor, drift: Tensor) -> Tensor:
        """A weight that from these inputs comes nearer to what `weight` makes of `inputs + drift`."""
        cross = drift.T @ self._weighted / self._unit**2
        return weight.addmm(weight, cross @ self.spread.T @ self.spread, alpha=_CORRECTION)


def rounded(weight: Tensor, precision: str, curvature: Curvature) -> Packed:
    spread, left = curvature.spread, weight.T.clone(memory_format=torch.contiguous_format)
    levels, scales = torch.empty_like(left), []
    for start in range(0, len(left), GROUP):
        end = min(start + GROUP, len(left))
        block, within = left[start:end], spread[start:end, start:end]
        if precision == "int4":
            scales.append(scales_for(block.T, precision, within.diagonal() ** -2)[:, 0])
        elif not scales:
            scales.append(scales_for(weight, precision)[:, 0])
        errors = torch.empty_like(block)
        for i, column in enumerate(block):
            levels[start + i] = to_levels(column / scales[-1], precision)
            errors[i] = (column - levels[start + i] * scales[-1]) / within[i, i]
            block[i + 1 :].addr_(within[i, i + 1 :], errors[i], alpha=-1)
        left[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    return Packed.of(precision, levels.T, torch.stack(scales, dim=1))


def with_residual(
    packed: Packed, weight: Tensor, curvature: Curvature, by_output: Tensor, spare_bytes: float
) -> Packed:
    """Adds the error's largest components, if a byte of them removes more than a byte of int8 would."""
    gain = (by_output / by_output.mean().clamp(min=1e-30) + _FLOOR).sqrt()[:, None]
    error = gain * (weight - packed.widened()) @ curvature.root
    with torch.random.fork_rng():
        torch.manual_seed(0)
        left, sizes, right = torch.svd_lowrank(error, min(2 * _RANKS[-1], *error.shape))
    removed = sizes.square().cumsum(dim=0) / error.square().sum().clamp(min=1e-30)
    per_rank = 2 * sum(weight.shape)
    price = per_rank / (packed_bytes("int8", weight.shape) - packed.nbytes)
    profits = {
        rank: float(removed[rank - 1]) - rank * price
        for rank in _RANKS
        if rank <= len(sizes) and rank * per_rank <= spare_bytes
    }
    rank = max(profits, key=profits.__getitem__, default=0)
    if not rank or profits[rank] <= 0:
        return packed
    down = right[:, :rank].T @ curvature.spread
    up = left[:, :rank] * sizes[:rank] / gain
    return replace(packed, down=down.bfloat16(), up=up.bfloat16())
