"""Second-order rounding of one weight: the columns not yet rounded compensate for each column's error.

The method is GPTQ (Frantar et al., 2022), with tokens weighted by their effect on the loss as in GuidedQuant
(Kim et al., 2025), and earlier layers' error corrected as in QEP (Arai and Ichikawa, 2025). Weights are
`[outputs, inputs]`. Weights and inputs are already Hadamard-rotated (see `weights.packed`).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mercury_engines.models.weights.packed import GROUP, Packed, packed_bytes, scales_for, to_levels

_DAMPING = 0.02
_FLOOR = 0.1  # This share of the mean importance is added to each, so that none counts for nothing.
# A token counts at most this many times the 90th percentile, since a few have inputs 1,000 times the others'.
_CEILING = 30.0
_CORRECTION = 0.5  # The share of earlier layers' error to correct. Correcting all would overfit.
_RANKS = (4, 8, 16, 32)
_STRIP = 512


class Curvature:
    """The loss's Hessian for one weight: an error in one of its rows costs `error @ hessian @ error`."""

    def __init__(self, inputs: Tensor, by_token: Tensor, is_expert: bool = False) -> None:
        """`inputs` is `[tokens, inputs]`, and `by_token` is each token's importance, `[tokens]`."""
        size, norms = inputs.shape[1], inputs.square().sum(dim=1).clamp(min=1e-20)
        energy = (by_token + _FLOOR * by_token.mean()) * norms
        energy = energy.clamp(max=_CEILING * float(energy.quantile(0.9)))
        self._weighted = inputs * (energy / norms)[:, None]
        hessian = inputs.new_zeros(size, size)
        for at in range(0, size, _STRIP):  # The factorisation reads only the upper triangle.
            strip = slice(at, at + _STRIP)
            hessian[strip, at:] = self._weighted[:, strip].T @ inputs[:, at:]
        # An expert may have seen few tokens. The fewer it saw, the less they are trusted.
        damping = max(_DAMPING, size / len(inputs)) if is_expert else _DAMPING
        hessian.diagonal().add_(damping * float(hessian.trace()) / size + 1e-30)
        # The root is `[inputs, inputs]` and upper triangular, with `root @ root.T == hessian`.
        root = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
        self._unit = float(root.diagonal().mean())
        self.root = root.div_(self._unit)

    def over_root(self, rows: Tensor) -> Tensor:
        """Multiplies `[rows, inputs]` by the root's inverse, which would be slow to compute."""
        result: Tensor = torch.linalg.solve_triangular(self.root, rows, upper=True, left=False)
        return result

    def cost(self, is_propagated: bool) -> float:
        """Returns the cost of a unit-variance error in every column, with or without error propagation."""
        factor = self.root.diagonal() if is_propagated else self.root
        return float(factor.square().sum()) * self._unit**2

    def correction(self, weight: Tensor, drift: Tensor) -> Tensor:
        """Returns the change, times the root, that brings `weight` closer to its output on `inputs + drift`.

        `drift` is `[tokens, inputs]`.
        """
        cross = torch.linalg.multi_dot([weight, drift.T, self._weighted])
        half: Tensor = torch.linalg.solve_triangular(self.root.T, cross, upper=False, left=False)
        return half.mul_(_CORRECTION / self._unit**2)


class Rounded(NamedTuple):
    """A quantised weight, and its error times the root, `[outputs, inputs]`, whose squares sum to its cost."""

    packed: Packed
    error: Tensor


def rounded(
    weight: Tensor,
    precision: str,
    curvature: Curvature,
    correction: Tensor | None = None,
    group: int = GROUP,
) -> Rounded:
    """Quantises `weight`, `[outputs, inputs]`, column by column, propagating each column's error."""
    root, columns = curvature.root, weight.T.contiguous()  # [inputs, outputs]
    levels, errors, scales = torch.empty_like(columns), torch.empty_like(columns), []
    weighted = torch.zeros_like(columns)
    weighted += 0.0 if correction is None else correction.T
    group = math.gcd(group, len(columns)) if precision == "int4" else GROUP
    for start in range(0, len(columns), group):
        end = min(start + group, len(columns))
        # Row i of `within` says how column i's error is propagated to the group's later columns.
        within = root[start:end, start:end].inverse()
        carried = weighted[start:end].addmm_(root[:start, start:end].T, errors[:start])
        block = columns[start:end].addmm(within.T, carried)
        if precision == "int4":
            scale = scales_for(block.T, precision, within.diagonal() ** -2)[:, 0]
            scales += [scale] * (group // GROUP)
        elif not scales:
            change = 0.0 if correction is None else curvature.over_root(correction)
            scales.append(scales_for(weight + change, precision)[:, 0])
        for i, column in enumerate(block):
            levels[start + i] = to_levels(column / scales[-1], precision)
            error = (column - levels[start + i] * scales[-1]) / within[i, i]
            block[i + 1 :].addr_(within[i, i + 1 :], error, alpha=-1)
        errors[start:end] = columns[start:end] - levels[start:end] * scales[-1]
        carried.addmm_(root[start:end, start:end].T, errors[start:end])
    return Rounded(Packed.of(precision, levels.T, torch.stack(scales, dim=1)), weighted.T)


def with_residual(
    result: Rounded, curvature: Curvature, by_output: Tensor, spare_bytes: float
) -> Packed:
    """Adds a low-rank residual that fits `spare_bytes`, if it removes more error per byte than int8 would.

    `by_output` is each output's importance, `[outputs]`.
    """
    gain = (by_output / by_output.mean().clamp(min=1e-30) + _FLOOR).sqrt()[:, None]
    packed, error = result.packed, gain * result.error
    with torch.random.fork_rng():
        torch.manual_seed(0)
        left, sizes, right = torch.svd_lowrank(error, min(2 * _RANKS[-1], *error.shape))
    removed = sizes.square().cumsum(dim=0) / error.square().sum().clamp(min=1e-30)
    per_rank = 2 * sum(error.shape)
    price = per_rank / (packed_bytes("int8", error.shape) - packed.nbytes)
    net_gains = {
        rank: float(removed[rank - 1]) - rank * price
        for rank in _RANKS
        if rank <= len(sizes) and rank * per_rank <= spare_bytes
    }
    rank = max(net_gains, key=net_gains.__getitem__, default=0)
    if not rank or net_gains[rank] <= 0:
        return packed
    down = curvature.over_root(right[:, :rank].T)
    up = left[:, :rank] * sizes[:rank] / gain
    return replace(packed, down=down.bfloat16(), up=up.bfloat16())
