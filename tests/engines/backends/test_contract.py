"""Every back end honours the same contract."""

from pathlib import Path

import pytest
import torch

from mercury_engines import Engine
from mercury_engines.backends.base import Span
from mercury_engines.backends.kv_cache import KVCache, gather_pages
from mercury_engines.backends.layout import group_spans
from mercury_engines.backends.onnx.backend import OnnxRuntimeBackend
from mercury_engines.backends.onnx.export import export
from mercury_engines.models.denoiser import Block, Slot
from mercury_engines.models.model import Model
from mercury_engines.models.sources.source import locate
from tests.support.checkpoints import oracle, random_prompts


@pytest.fixture(params=["torch", "onnxruntime", "the graph for TensorRT"])
def backend(request, converted, tmp_path: Path):
    if request.param in ("torch", "onnxruntime"):
        return Engine.load(converted, backend=request.param, precision="fp32").loop.backend
    model = Model(locate(converted))
    export(model, "fp32", tmp_path, fused_attention=True)
    return OnnxRuntimeBackend(model, 64, 16, tmp_path, threads=1)


def commit(backend, tokens, pages):
    kv = backend.forward([Span.causal(tokens, pages, 0)]).kv
    backend.kv_cache.commit(kv, [pages[i // 16] * 16 + i % 16 for i in range(len(tokens))])


def test_a_query_sees_exactly_the_keys_before_its_limit(backend, converted):
    (tokens,) = random_prompts([27])
    until = [*range(1, 21), 24, 24, 24, 24, 27, 27, 27]  # A causal prefix, then two blocks.
    mask = torch.where(torch.arange(27) < torch.tensor(until)[:, None], 0.0, -torch.inf)
    expected = oracle(converted / "base")(
        torch.tensor([tokens]), attention_mask=mask[None, None]
    ).logits[0]

    commit(backend, tokens[:20], [9, 2])
    hidden = backend.forward([Span(tokens[20:], range(20, 27), until[20:], [9, 2], 20)]).hidden
    torch.testing.assert_close(backend.head(hidden), expected[20:], atol=1e-4, rtol=0)


def test_a_forward_pass_does_not_write_to_the_kv_cache(backend):
    backend.forward([Span.causal([1, 2, 3], [1], 0)])
    assert not any(plane[:4].any() for layer in backend.kv_cache.layers for plane in layer)


def test_spans_of_very_different_sizes_come_back_in_order(backend):
    prefix, long, short = random_prompts([20, 300, 3])
    commit(backend, prefix, [1, 2])
    spans = [Span.causal(short, [1, 2], 20), Span.causal(long, [], 0), Span.causal([5], [1, 2], 17)]
    assert group_spans(spans) == [[0, 2], [1]]
    for together, *apart in zip(
        backend.forward(spans), *(backend.forward([s]) for s in spans), strict=True
    ):
        torch.testing.assert_close(together, torch.cat(apart), atol=1e-4, rtol=0)


def test_the_denoiser_agrees_with_the_reference(backend, converted):
    def outputs(runner):
        commit(runner, random_prompts([20])[0], [3, 1])
        hidden = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
        ids = torch.tensor([[7, 7, 7], [9, 7, 4], [7, 0, 2], [0, 1, 2]])
        states = runner.denoise(
            [Span([9, 7, 4], range(20, 23), [23] * 3, [3, 1], 20)], Block(hidden, *ids)
        )
        return runner.read_out(Slot(states, ids[0], ids[1], ids[3]))

    reference = Engine.load(converted, backend="torch").loop.backend
    torch.testing.assert_close(outputs(backend), outputs(reference), atol=2e-4, rtol=0)


def test_layers_may_have_different_page_shapes():
    kv_cache = KVCache([(2, 4), (2, 4), (1, 6)], num_pages=3, page_size=2)
    rows = torch.arange(2 * 44.0).view(2, 44)
    kv_cache.commit(rows, [5, 2])
    stored = [
        gather_pages(plane, torch.tensor([2, 1])) for layer in kv_cache.layers for plane in layer
    ]
    assert torch.equal(torch.cat(stored, dim=1)[1:3], rows)
