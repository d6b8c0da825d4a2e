import threading

import onnx
import pytest
import torch

from mercury_engines import Engine, MercuryError
from mercury_engines.backends.base import Span
from mercury_engines.backends.onnx import cache
from mercury_engines.backends.onnx.export import export
from mercury_engines.models.model import Model
from mercury_engines.models.source import locate
from tests.support.checkpoints import random_prompts


@pytest.fixture
def model(llama):
    return Model(locate(llama))


def test_int8_is_accurate_despite_an_outlier_channel_and_ignores_the_other_rows(llama):
    exact, rounded = (Engine.load(llama, precision=p).loop.backend for p in ("fp32", "int8"))
    hidden = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    hidden[0, 3], hidden[1], hidden[2] = 40.0, 0.0, hidden[2] * 1000
    found, expected = rounded.head(hidden), exact.head(hidden)
    assert ((found - expected).norm(dim=1) <= 0.012 * expected.norm(dim=1)).all()
    assert torch.equal(found[3:], rounded.head(hidden[3:]))


def test_the_int8_decoder_stays_close_to_fp32(llama):
    span = Span.causal(random_prompts([40])[0], [], 0)
    exact, rounded = (
        Engine.load(llama, precision=p).loop.backend.forward([span]).hidden
        for p in ("fp32", "int8")
    )
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.08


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


def test_replicas_that_start_together_build_once(model, tmp_path):
    finished = []

    def progress(task, done, total):
        finished.append(done == total)

    threads = [
        threading.Thread(target=cache.build, args=(model, "int8", tmp_path, progress))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(finished) == 1
    assert cache.is_built(cache.build_folder(model, "int8", tmp_path))


def test_an_interrupted_build_leaves_nothing_that_looks_finished(model, tmp_path):
    def interrupt(task, done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.build(model, "int8", tmp_path, interrupt)
    assert not list(tmp_path.rglob("*.onnx"))


def test_a_damaged_build_is_made_again(model, tmp_path):
    graph = cache.build(model, "fp32", tmp_path) / "decoder.onnx"
    whole = graph.read_bytes()
    graph.write_bytes(whole[:100])
    cache.build(model, "fp32", tmp_path)
    assert graph.read_bytes() == whole


def test_an_unwritable_cache_names_the_way_out(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MercuryError, match=r"cannot write to .*MERCURY_CACHE_DIR"):
        cache.build(model, "int8", tmp_path / "file" / "cache")
