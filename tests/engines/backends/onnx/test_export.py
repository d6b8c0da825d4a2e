"""The accuracy of the ONNX graphs in int8, and the validity of those exported for TensorRT."""

import onnx
import onnxruntime
import pytest
import torch

from mercury_engines import Engine
from mercury_engines.backends.base import Span
from mercury_engines.backends.onnx.backend import OnnxRuntimeBackend
from mercury_engines.backends.onnx.export import export
from mercury_engines.backends.torch.backend import TorchBackend
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from tests.support.checkpoints import random_prompts, write_checkpoint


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


@pytest.mark.parametrize("precision", ["int8", "int4", "fp8"])
def test_a_quantised_mixture_with_fused_attention_equals_torch(tmp_path, monkeypatch, precision):
    # ONNX Runtime would fuse the Q/DQ nodes into kernels that round the activations too.
    exact = onnxruntime.SessionOptions()
    exact.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    monkeypatch.setattr(onnxruntime, "SessionOptions", lambda: exact)
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = Model(locate(write_checkpoint(tmp_path / "model", "qwen3_moe", **sizes)))
    export(model, precision, tmp_path, fused_attention=True, dtype=torch.float32)
    found = OnnxRuntimeBackend(model, 2, 16, tmp_path, threads=1)
    devices = [torch.device("cpu")] * model.config.num_layers
    expected = TorchBackend(model, 2, 16, torch.float32, devices, precision=precision)
    spans = [Span.causal(random_prompts([20])[0], [], 0)]
    torch.testing.assert_close(found.forward(spans), expected.forward(spans), atol=1e-4, rtol=0)
