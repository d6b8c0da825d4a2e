"""Packing, second-order rounding, and the choice of precisions."""

import math

import pytest
import torch

from mercury_engines.models.weights.packed import hadamard_rotate, packed_bytes, round_to_nearest
from mercury_engines.optimize.budget import PrecisionOption, choose
from mercury_engines.optimize.rounding import Curvature, rounded, with_residual


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, seed):
    return randn(tokens, 128, seed=seed) @ (randn(128, 128, seed=9) * 0.95 ** torch.arange(128)).T


@pytest.mark.parametrize(
    ("precision", "features", "error"),
    [("int8", 96, 0.008), ("int8", 7, 0.008), ("fp8", 64, 0.03), ("int4", 96, 0.1)],
)
def test_a_packed_weight_has_the_predicted_size_and_error(precision, features, error):
    weight = randn(3, 50, features)
    packed = round_to_nearest(weight, precision)
    assert packed.nbytes == packed_bytes(precision, weight.shape)
    assert (
        error / 3 < (hadamard_rotate(packed.dequantised()) - weight).norm() / weight.norm() < error
    )


@pytest.mark.parametrize("precision", ["int4", "int8", "fp8"])
def test_error_propagation_beats_plain_rounding_on_new_inputs_by_as_much_as_expected(precision):
    weight, unseen = randn(64, 128), hadamard_rotate(correlated(2000, 2))
    curvature = Curvature(hadamard_rotate(correlated(2000, 1)), torch.ones(2000))
    plain, propagated = (
        (unseen @ (packed.dequantised() - hadamard_rotate(weight)).T).square().sum()
        for packed in (
            round_to_nearest(weight, precision),
            rounded(hadamard_rotate(weight), precision, curvature).packed,
        )
    )
    assert propagated / plain < 0.3
    assert propagated / plain == pytest.approx(
        curvature.cost(True) / curvature.cost(False), rel=0.6
    )


def test_a_weight_is_corrected_for_what_earlier_layers_did_to_its_inputs():
    weight, exact = randn(64, 128), randn(4000, 128, seed=1)
    shrunk = 0.8 * exact
    curvature = Curvature(shrunk, torch.ones(4000))
    correction = curvature.correction(weight, exact - shrunk)
    corrected = rounded(weight, "int8", curvature, correction).packed.dequantised()
    assert (0.8 * corrected - weight).norm() < 0.55 * (0.8 * weight - weight).norm()


def test_the_error_that_rounding_reports_is_the_corrected_weights():
    weight, inputs = randn(64, 640), randn(2000, 640, seed=1)
    curvature = Curvature(inputs, torch.ones(2000))
    hessian, product = inputs.T @ inputs, curvature.root @ curvature.root.T
    assert torch.cosine_similarity(hessian.triu(1).flatten(), product.triu(1).flatten(), 0) > 0.999
    correction = curvature.correction(weight, 0.1 * inputs)
    target = weight + curvature.over_root(correction)
    packed, error = rounded(weight, "int4", curvature, correction)
    torch.testing.assert_close(
        error, (target - packed.dequantised()) @ curvature.root, atol=1e-3, rtol=0
    )


def test_a_residual_is_added_only_where_it_pays_and_fits():
    weight, curvature = randn(512, 256), Curvature(randn(2000, 256, seed=1), torch.ones(2000))
    result, even = rounded(weight, "int4", curvature), torch.ones(512)
    packed = result.packed
    uneven = torch.cat([torch.full((4,), 1e4), even[4:]])
    assert with_residual(result, curvature, even, math.inf) is packed
    assert with_residual(result, curvature, uneven, 100) is packed
    better = with_residual(result, curvature, uneven, math.inf)
    before, after = ((each.dequantised() - weight)[:4].norm() for each in (packed, better))
    assert (len(better.down), after < 0.2 * before) == (4, True)


def test_bytes_go_where_they_remove_most_loss():
    def options(size, loss):
        return [
            PrecisionOption("int4", size, loss),
            PrecisionOption("int8", 2 * size, loss / 99),
            PrecisionOption("bf16", 4 * size, 0),
        ]

    def chosen(max_bytes, max_loss):
        modules = {"frail": options(10, 5.0), "large": options(100, 9.0), "hardy": options(10, 0.1)}
        return [option.precision for option in choose(modules, max_bytes, max_loss).values()]

    assert chosen(120, 0) == ["int4"] * 3
    assert chosen(130, 0) == chosen(math.inf, 9.2) == ["int8", "int4", "int4"]
    assert chosen(math.inf, 1) == ["int8", "int8", "int4"]
    assert chosen(math.inf, 0) == ["bf16"] * 3


def test_an_expert_that_saw_few_tokens_is_not_fitted_to_them():
    weight, few = randn(64, 128), randn(16, 128, seed=1)
    plain = (round_to_nearest(weight, "int4").dequantised() - hadamard_rotate(weight)).norm()
    undamped, damped = (
        (
            rounded(hadamard_rotate(weight), "int4", curvature).packed.dequantised()
            - hadamard_rotate(weight)
        ).norm()
        for curvature in (Curvature(few, torch.ones(16), is_expert) for is_expert in (False, True))
    )
    assert damped < 1.02 * plain < undamped
