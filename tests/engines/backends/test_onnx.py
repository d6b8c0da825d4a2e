"""The accuracy of the ONNX graphs in int8, and the validity of those exported for TensorRT."""

import onnx
import pytest
import torch

from mercury_engines import Engine
from mercury_engines.backends.base import Span
from mercury_engines.backends.onnx.export import export
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from tests.support.checkpoints import random_prompts


def test_int8_is_accurate_despite_an_outlier_channel_and_ignores_the_other_rows(llama):
    exact, quantised = (
        Engine.load(llama, backend="onnxruntime", precision=p).loop.backend
        for p in ("fp32", "int8")
    )
    hidden = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    hidden[0, 3], hidden[1], hidden[2] = 40.0, 0.0, hidden[2] * 1000
    found, expected = quantised.head(hidden), exact.head(hidden)
    assert ((found - expected).norm(dim=1) <= 0.012 * expected.norm(dim=1)).all()
    assert torch.equal(found[3:], quantised.head(hidden[3:]))


def test_the_int8_decoder_stays_close_to_fp32(llama):
    span = Span.causal(random_prompts([40])[0], [], 0)
    exact, quantised = (
        Engine.load(llama, backend="onnxruntime", precision=p).loop.backend.forward([span]).hidden
        for p in ("fp32", "int8")
    )
    assert 0 < (quantised - exact).norm() / exact.norm() < 0.08


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_graphs_for_tensorrt_are_valid_and_use_only_standard_operators(
    converted, tmp_path, precision
):
    export(Model(locate(converted)), precision, tmp_path, fused_attention=True)
    assert {path.stem for path in tmp_path.glob("*.onnx")} == {
        "decoder",
        "head",
        "denoiser",
        "readout",
    }
    for path in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
