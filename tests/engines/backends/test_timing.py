"""What `auto` remembers of timing torch against TensorRT."""

import json

import pytest

from mercury_engines import Engine
from mercury_engines.backends import timing
from mercury_engines.backends.tensorrt.backend import TensorRtBackend
from tests.engines.backends.tensorrt.test_plugin import SMALL, small  # noqa: F401
from tests.support.pretend_tensorrt import pretend_tensorrt


@pytest.mark.parametrize("faster", ["tensorrt", "torch"])
def test_a_back_end_that_failed_once_is_timed_again(small, gpu, monkeypatch, tmp_path, faster):  # noqa: F811
    pretend_tensorrt(monkeypatch)
    timed = []

    def step_seconds(backend, options):
        timed.append("tensorrt" if isinstance(backend, TensorRtBackend) else "torch")
        if timed[-1] != faster:
            return 0.002
        if timed.count(faster) == 1:
            raise RuntimeError("CUDA out of memory")
        return 0.001

    def chosen():
        return Engine.load(small, self_check=False, cache_dir=tmp_path, **SMALL).backend

    monkeypatch.setattr(timing, "step_seconds", step_seconds)
    assert chosen() != faster
    (path,) = tmp_path.glob("timings/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {faster: None}))  # As 0.2.0 left it.
    assert chosen() == faster
    assert timed == ["torch", "tensorrt", faster]
