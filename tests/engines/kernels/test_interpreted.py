"""The kernels in Triton's interpreter. It cannot multiply bf16, so fp16 stands for half precision."""

from functools import partial

import pytest
import torch

from tests.support import kernels
from tests.support.pretend_flash import pretend_flash

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Rows of padding hold anything.
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


@pytest.mark.parametrize("name", kernels.ATTENTIONS)
@pytest.mark.parametrize(
    ("dtype", "processors"), [(torch.float32, 1), (torch.float32, 132), (torch.float16, 132)]
)
def test_paged_attention_equals_the_reference_whole_or_split(name, dtype, processors):
    from mercury_engines.kernels.attention import paged_attention

    attend = partial(paged_attention, processors=processors)
    kernels.check_attention(
        attend, kernels.mixed_spans(16), kernels.ATTENTIONS[name], 16, dtype, "cpu"
    )


@pytest.mark.parametrize("single_blocks", [False, True])
def test_two_flash_attn_calls_merge_into_the_reference(monkeypatch, single_blocks):
    pretend_flash(monkeypatch)
    from mercury_engines.backends.cuda.flash import flash_attention

    spans = kernels.mixed_spans(256)[:: 2 if single_blocks else 1]
    attend = partial(flash_attention, single_blocks=single_blocks)
    kernels.check_attention(
        attend, spans, kernels.ATTENTIONS["grouped"], 256, torch.bfloat16, "cpu"
    )


@DTYPES
def test_norms_and_rotations_equal_the_reference(dtype):
    kernels.check_rows(dtype, "cpu")


@DTYPES
def test_grouped_experts_equal_the_reference(dtype):
    kernels.check_experts(dtype, "cpu")


def test_the_fused_draw_equals_the_reference():
    kernels.check_sampling("cpu")
