"""Runs the interpreter's kernel checks on compiled kernels, and at real sizes too."""

import pytest
import torch

from tests.support import kernels

pytestmark = pytest.mark.gpu
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@DTYPES
@pytest.mark.parametrize("name", kernels.ATTENTIONS)
@pytest.mark.parametrize("prompt", [37, 170])
def test_paged_attention(name, dtype, prompt):
    for processors in (1, 132):
        kernels.check_paged_attention(name, dtype, "cuda", processors, prompt)


@DTYPES
def test_norms_gates_and_rotations(dtype):
    kernels.check_rows(dtype, "cuda")
    kernels.check_rotation(dtype, "cuda")


@pytest.mark.parametrize("precision", kernels.PRECISIONS)
@pytest.mark.parametrize("rows", [3, 16, 30, 50, 300])
def test_matmul(precision, rows):
    for outputs, inputs in ((4096, 4096), (70, 608)):
        kernels.check_matmul(precision, rows, outputs, inputs, torch.bfloat16, "cuda")


@pytest.mark.parametrize("precision", kernels.PRECISIONS[1:])
def test_fused_operands(precision):
    kernels.check_fused_operands(precision, torch.bfloat16, "cuda")


@pytest.mark.parametrize("name", kernels.ROUTERS)
def test_routing(name):
    kernels.check_routing(name, "cuda")


@pytest.mark.parametrize("precision", kernels.PRECISIONS)
def test_experts(precision):
    kernels.check_experts(precision, torch.bfloat16, "cuda")


@pytest.mark.parametrize("tempered", [False, True])
def test_sampling(tempered):
    kernels.check_sampling(tempered, "cuda", size=151936)
