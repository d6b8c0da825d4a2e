"""Runs the kernels in Triton's interpreter. It cannot multiply bf16, so fp16 stands in for it."""

import pytest
import torch

from mercury_engines.backends.cuda.graph_runner import GraphCall
from tests.support import kernels
from tests.support.pretend_flash import pretend_flash

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows hold garbage.
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


@pytest.fixture(autouse=True)
def exact_fp8(monkeypatch):
    """The interpreter's own conversions to and from fp8 round wrongly."""
    from triton.runtime import interpreter

    def convert(values, source, target, rounding):
        types = {"fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}
        converted = torch.from_numpy(values.copy()).view(types[source.name]).to(types[target.name])
        return converted.view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.mark.parametrize("name", kernels.ATTENTIONS)
@pytest.mark.parametrize(
    ("dtype", "processors"), [(torch.float32, 1), (torch.float32, 132), (torch.float16, 132)]
)
def test_paged_attention_equals_the_reference_whole_or_split(name, dtype, processors):
    kernels.check_paged_attention(name, dtype, "cpu", processors)


def test_paged_attention_equals_the_reference_in_tall_tiles():
    kernels.check_paged_attention("grouped", torch.float32, "cpu", 132, prompt=90)


@pytest.mark.parametrize("single_blocks", [False, True])
def test_two_flash_attn_calls_merge_into_the_reference(monkeypatch, single_blocks):
    pretend_flash(monkeypatch)
    from mercury_engines.backends.torch.flash import FlashAttention, flash_attention

    spans = kernels.mixed_spans(256)[:: 2 if single_blocks else 1]

    def packing(spans, page_size):
        arrays = kernels.padded(spans, page_size)  # This has more padding spans than a real pass.
        call = FlashAttention.pack(GraphCall("", (), 0, {}, {}, {}), spans, page_size, False)
        assert ("first" in call.arrays) == single_blocks
        return arrays | {"first": arrays["pad"][:, 0]} if single_blocks else arrays

    kernels.check_attention(
        flash_attention, packing, spans, kernels.ATTENTIONS["grouped"], 256, torch.bfloat16, "cpu"
    )


@DTYPES
def test_norms_and_rotations_equal_the_reference(dtype):
    kernels.check_rows(dtype, "cpu")
    kernels.check_rotation(dtype, "cpu")


@pytest.mark.parametrize("precision", kernels.PRECISIONS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(3, 70, 2048), (40, 64, 96), (130, 33, 608)]
)
def test_matmuls_equal_those_of_the_dequantised_weights(precision, rows, outputs, inputs):
    kernels.check_matmul(precision, rows, outputs, inputs, torch.float32, "cpu")


@pytest.mark.parametrize("precision", kernels.PRECISIONS[1:])
def test_kernels_store_the_operand_of_the_next_matmul(precision):
    kernels.check_fused_operands(precision, torch.float32, "cpu")


@pytest.mark.parametrize("name", kernels.ROUTERS)
def test_routing_equals_the_reference(name):
    kernels.check_routing(name, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("precision", kernels.PRECISIONS)
def test_grouped_experts_equal_the_reference(precision):
    kernels.check_experts(precision, torch.float32, "cpu")


@pytest.mark.parametrize("tempered", [False, True])
def test_the_fused_sampler_equals_the_cpu_sampler(tempered):
    kernels.check_sampling(tempered, "cpu")
